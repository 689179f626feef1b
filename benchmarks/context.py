"""Context parallelism on four ranks: bytes sent and kept, and training at 32K tokens."""

import re
from typing import Any

import torch
from megatron.core import mpu, tensor_parallel

from benchmarks.dense import MIB
from benchmarks.harness import GROUPS, HEADS, HIDDEN, LAYERS, LENGTH, MegatronTrainer
from benchmarks.storage import StorageTracker
from tests.context.traffic import Traffic, minimum
from tests.support.ranks import run_ranks
from tests.support.training import LLAMA, TINY, losses, pretrain

CP = 4
# Each algorithm, and how many ranks share out its heads.
DEGREES = {"megatron": 1, "ulysses": CP, "hybrid": 2, "kvallgather": 1}
LONG = f"""
    --seq-length 32768 --max-position-embeddings 32768 --context-parallel-size {CP}
    --num-layers 1 --num-attention-heads 2 --micro-batch-size 1 --global-batch-size 1
    --mock-data --tokenizer-type NullTokenizer --vocab-size 100
"""


def sent_and_kept(size: int, variants: list[dict[str, Any]]) -> list[tuple[int, int]]:
    """On one rank, for each config: bytes sent a layer, and bytes that forward leaves."""
    torch.distributed.init_process_group("nccl")
    mpu.initialize_model_parallel(context_parallel_size=size)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    found = []
    for options in variants:
        trainer = MegatronTrainer(context_parallel_size=size, **options)
        text = trainer.text(LENGTH // size)
        with Traffic() as traffic:
            with StorageTracker() as tracker:
                loss = trainer.loss(text)
            kept = tracker.live
            loss.backward()
        found.append((traffic.sent // LAYERS, kept))
    return found


def measure() -> list[dict[str, Any]]:
    variants = [
        {"context_parallel_algo": f"{name}_cp_algo"}
        | ({"ulysses_degree_in_cp": degree} if name == "hybrid" else {})
        for name, degree in DEGREES.items()
    ]
    ((_, whole),) = run_ranks(1, sent_and_kept, 1, [{}]).results[0]
    ranks = run_ranks(CP, sent_and_kept, CP, variants).results
    rows, width = [], HIDDEN // HEADS
    for (name, degree), found in zip(DEGREES.items(), zip(*ranks, strict=True), strict=True):
        sent, kept = map(max, zip(*found, strict=True))
        rows.append(
            {
                "run": f"{name}_cp_algo, {LENGTH} tokens",
                "sent a layer": sent,
                "minimum": minimum(CP, degree, LENGTH // CP, HEADS, GROUPS, width, width, 4),
                "kept (MiB)": round(kept / MIB, 1),
                "kept (% of CP1)": round(100 * kept / whole, 1),
                "loss": "",
                "step (s)": "",
            }
        )
    log = pretrain(CP, TINY, LLAMA, LONG)
    milliseconds = min(map(float, re.findall(r"per iteration \(ms\): (\S+)", log)))
    curve = ", ".join(f"{loss:.3f}" for loss in losses(log).values())
    long = {"run": "a small model, 32768 tokens", "loss": curve}
    return [*rows, dict.fromkeys(rows[0], "") | long | {"step (s)": round(milliseconds / 1000, 1)}]
