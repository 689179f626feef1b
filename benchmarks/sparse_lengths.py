"""The delta and sparse shapes as the sequence grows tenfold: peak memory."""

from typing import Any

from benchmarks.delta import MegatronDelta
from benchmarks.dense import MIB
from benchmarks.harness import Remote
from benchmarks.mamba_lengths import peak_bytes
from benchmarks.sparse import MegatronSparse

LENGTHS = (1024, 10240)


def measure() -> list[dict[str, Any]]:
    rows = []
    for name, make in {"delta": MegatronDelta, "sparse": MegatronSparse}.items():
        with Remote(make) as trainer:
            peaks = {f"{n} (MiB)": round(trainer(peak_bytes, n) / MIB, 1) for n in LENGTHS}
        rows.append({"shape": name, **peaks})
    return rows
