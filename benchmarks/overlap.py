"""All-to-all hidden by --moe-alltoall-overlap-comm: the moe shape at EP2, on a modelled link.

It runs on the CPU whatever the machine has, and needs two idle cores: it measures wall time.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import Remote, start_megatron
from benchmarks.moe import MegatronMoE
from mindspeed_adapter import platforms
from mindspeed_adapter.patching.swap import swapped
from tests.support.ranks import free_port

SHARE, LATENCY, ROUNDS = 0.3, 1e-3, 3


class Link:
    """Carries one all-to-all at a time, for a latency plus its remote bytes over a bandwidth.

    The data really goes through gloo. A wait ends when both that and the modelled time are over.
    """

    def __init__(self, latency: float = 0.0, bandwidth: float = float("inf")) -> None:
        self.latency, self.bandwidth = latency, bandwidth
        self.real = dist.all_to_all_single
        self.messages = self.bytes = 0
        self.free_at = self.busy = self.waited = 0.0

    def all_to_all(
        self, into: Any, source: Any, arriving: list, leaving: list, group: Any, async_op: bool
    ) -> Any:
        work = self.real(into, source, arriving, leaving, group, async_op=async_op)
        rows = max(sum(each) - each[group.rank()] for each in (arriving, leaving))
        size = rows * source.shape[1:].numel() * source.itemsize
        seconds = self.latency + size / self.bandwidth
        self.messages += 1
        self.bytes += size
        self.busy += seconds
        self.free_at = max(self.free_at, time.perf_counter()) + seconds
        return SimpleNamespace(wait=partial(self.wait, work, self.free_at))

    def wait(self, work: Any, arrival: float) -> None:
        start = time.perf_counter()
        work.wait()
        time.sleep(max(0, arrival - time.perf_counter()))
        self.waited += time.perf_counter() - start


def timed_step(trainer: MegatronMoE, link: Link, text: torch.Tensor) -> dict[str, float]:
    dist.barrier()
    with swapped(dist, all_to_all_single=link.all_to_all):
        start = time.perf_counter()
        loss = trainer.loss(text)
        forward = link.waited
        loss.backward()
        trainer.update()
        step = time.perf_counter() - start
    return {"step": step, "busy": link.busy, "forward": forward, "backward": link.waited - forward}


def build() -> dict[str, MegatronMoE]:
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    start_megatron(expert_model_parallel_size=2)
    trainers = {}
    for name, overlap in (("plain", False), ("overlapped", True)):
        # The same weights, and fixed, so that every step routes the same way.
        model_parallel_cuda_manual_seed(0, force_reset_rng=True)
        trainer = MegatronMoE(expert_model_parallel_size=2, moe_alltoall_overlap_comm=overlap)
        for group in trainer.optimizer.param_groups:
            group["lr"] = 0.0
        trainers[name] = trainer
    return trainers


def run_rank(trainers: dict[str, MegatronMoE]) -> tuple[float, dict[str, dict[str, float]]]:
    torch.manual_seed(dist.get_rank())
    plain = trainers["plain"]
    text = plain.text()
    for trainer in trainers.values():
        timed_step(trainer, Link(), text)  # The warm-up.
    free = Link()
    computing = timed_step(plain, free, text)["step"] - free.waited
    sending = computing * SHARE / (1 - SHARE) - free.messages * LATENCY
    bandwidth = torch.tensor(free.bytes / sending / dist.get_world_size())
    dist.all_reduce(bandwidth)

    steps: dict[str, list] = {name: [] for name in trainers}
    for _ in range(ROUNDS):
        for name, trainer in trainers.items():
            steps[name].append(timed_step(trainer, Link(LATENCY, bandwidth.item()), text))
    return bandwidth.item(), {
        name: {key: statistics.median(step[key] for step in each) for key in each[0]}
        for name, each in steps.items()
    }


def measure() -> list[dict[str, Any]]:
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    world |= {platforms.VARIABLE: "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [Remote(build, world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    with ranks[0], ranks[1], ThreadPoolExecutor() as pool:
        (bandwidth, found), _ = pool.map(lambda rank: rank(run_rank), ranks)
    plain = found["plain"]

    def saved(each: dict[str, float], *keys: str) -> int:
        return round(100 * sum(plain[key] - each[key] for key in keys) / plain["busy"])

    return [
        {
            "dispatcher": name,
            "modelled link": f"{1e3 * LATENCY:.0f} ms + {bandwidth / 2**20:.0f} MiB/s",
            "step (s)": round(each["step"], 2),
            "all-to-all (s)": round(each["busy"], 2),
            "all-to-all / step (%)": round(100 * each["busy"] / each["step"]),
            "waits, forward (s)": round(each["forward"], 2),
            "waits, backward (s)": round(each["backward"], 2),
            # The steps also show what stages cost or save in computing. The waits do not, but
            # they include waiting for a slower peer.
            "hidden, by steps (%)": saved(each, "step"),
            "hidden, by waits (%)": saved(each, "forward", "backward"),
        }
        for name, each in found.items()
    ]
