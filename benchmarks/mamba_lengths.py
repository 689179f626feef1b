"""The mamba shape as the sequence grows tenfold: time, memory, and bytes sent at CP2."""

from typing import Any

import torch

from benchmarks.dense import MIB
from benchmarks.harness import HIDDEN, LAYERS, Remote, Trainer, start_megatron
from benchmarks.mamba import EXPAND, HEAD, STATE, MegatronMamba
from benchmarks.storage import StorageTracker
from tests.context.traffic import Traffic
from tests.support.ranks import run_ranks

LENGTHS, CP = (2048, 20480), 2
# As a device's allocator does. glibc would map each tensor above 32 MiB anew, and fault it in.
CACHING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def peak_bytes(trainer: Trainer, length: int) -> int:
    with StorageTracker() as tracker:
        trainer.loss(trainer.text(length)).backward()
    return tracker.peak


def sent_a_layer() -> list[int]:
    """On one rank, at each length."""
    start_megatron(context_parallel_size=CP)
    trainer, sent = MegatronMamba(context_parallel_size=CP), []
    for length in LENGTHS:
        with Traffic() as traffic:
            trainer.loss(trainer.text(length // CP)).backward()
        sent.append(traffic.sent // LAYERS)
    return sent


def sent_by_all_to_all(length: int) -> int:
    """Upstream's scheme, computed: z, x, dt and y split by head, and the one group's B and C
    repeated for every rank. Each goes once in forward and once in backward.
    """
    inner = EXPAND * HIDDEN
    width = 3 * inner + inner // HEAD + 2 * STATE * CP
    return 2 * (length // CP) * width * (CP - 1) // CP * torch.float32.itemsize


def measure() -> list[dict[str, Any]]:
    rows = []
    sent = run_ranks(CP, sent_a_layer).results[0]
    with Remote(MegatronMamba, CACHING) as trainer:
        trainer(Trainer.step_seconds)  # The warm-up.
        for length, size in zip(LENGTHS, sent, strict=True):
            seconds = min(trainer(Trainer.step_seconds, length) for _ in range(2))
            rows.append(
                {
                    "sequence": length,
                    "step (s)": round(seconds, 2),
                    "kept (MiB)": round(trainer(Trainer.kept_bytes, length) / MIB, 1),
                    "peak (MiB)": round(trainer(peak_bytes, length) / MIB, 1),
                    "sent a layer": size,
                    "all-to-all would send": sent_by_all_to_all(length),
                }
            )
    return rows
