"""Bytes kept for backward on the dense shape, as the sequence grows tenfold."""

from functools import partial
from typing import Any

from benchmarks.dense import CHEAP, MIB
from benchmarks.harness import MegatronTrainer, Remote, Trainer


def measure() -> list[dict[str, Any]]:
    with Remote(partial(MegatronTrainer, **CHEAP)) as trainer:
        kept = {length: trainer(Trainer.kept_bytes, length) for length in (1024, 4096, 10240)}
    return [
        {"sequence": length, "kept (MiB)": round(size / MIB, 1), "bytes a token": size // length}
        for length, size in kept.items()
    ]
