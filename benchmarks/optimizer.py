"""--reuse-fp32-param on the dense shape in bf16: bytes, the step's peak, and time."""

import gc
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from benchmarks.harness import MegatronTrainer, Remote, median_step_seconds
from benchmarks.storage import StorageTracker
from mindspeed_adapter import platforms

MIB = 2**20
NAMES = {False: "ordinary", True: "--reuse-fp32-param"}


def build(reuse: bool, is_distributed: bool = False) -> MegatronTrainer:
    options = {"reuse_fp32_param": reuse, "use_distributed_optimizer": is_distributed}
    return MegatronTrainer(options, bf16=True)


def count_bytes(reuse: bool, is_distributed: bool) -> tuple[int, int, int]:
    """The parameter count, the bytes of weights and masters, and all bytes at the step's peak."""
    with StorageTracker() as tracker:
        trainer = build(reuse, is_distributed)
        gc.collect()
        gradients = [buffer.grad_data for buffer in trainer.model.buffers]
        held = tracker.live - sum(each.nbytes for each in gradients)
        for _ in range(2):  # The first step allocates the moments.
            for each in gradients:
                each.fill_(1)  # Large enough to be clipped.
            tracker.peak = 0
            trainer.optimizer.step()
    return sum(param.numel() for param in trainer.model.parameters()), held, tracker.peak


def count_on_rank(folder: str, size: int, rank: int) -> list[tuple[int, int, int]]:
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl", f"file://{folder}/store", world_size=size, rank=rank
    )
    counts = [count_bytes(reuse, size > 1) for reuse in NAMES]
    torch.distributed.destroy_process_group()
    return counts


def on_ranks(size: int, function: Callable) -> list[Any]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        return list(pool.map(partial(function, folder, size), range(size)))


def optimizer_seconds(trainer: MegatronTrainer) -> float:
    runtime = platforms.current().runtime
    clock = time.process_time if platforms.current().name == "cpu" else time.perf_counter
    for buffer in trainer.model.buffers:
        buffer.grad_data.normal_()
    runtime.synchronize()
    start = clock()
    trainer.optimizer.step()
    runtime.synchronize()
    return clock() - start


def measure() -> list[dict[str, Any]]:
    with Remote(partial(build, False)) as ordinary, Remote(partial(build, True)) as split:
        trainers = dict(zip(NAMES.values(), (ordinary, split), strict=True))
        seconds = list(median_step_seconds(trainers).values())
        turns = [[each(optimizer_seconds) for each in trainers.values()] for _ in range(15)]
    alone = [statistics.median(times) for times in zip(*turns, strict=True)]
    rows = [
        {
            "optimizer": name,
            "step (s)": round(seconds[reuse], 3),
            "step / ordinary": round(seconds[reuse] / seconds[False], 3),
            "optimizer alone (ms)": round(1000 * alone[reuse]),
        }
        for reuse, name in NAMES.items()
    ]
    # DP2 needs two devices, or the CPU.
    has_two = platforms.current().name == "cpu" or torch.cuda.device_count() > 1
    for size in (1, 2) if has_two else (1,):
        for row, *ranks in zip(rows, *on_ranks(size, count_on_rank), strict=True):
            count, held, peak = map(max, zip(*ranks, strict=True))
            row[f"DP{size} weights + masters (bytes / N)"] = round(held / count, 3)
            row[f"DP{size} peak (MiB)"] = round(peak / MIB, 1)
    return rows
