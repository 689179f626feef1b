"""The bubble and the hidden all-to-all at PP4 x EP2, with 16 moe layers and 16 micro-batches.

Eight ranks on a few cores would distort wall time. So each kind of pass is recorded at EP2, as
pieces of CPU time between its all-to-alls, and replayed in the schedule's order on a modelled link.
"""

import dataclasses
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import HIDDEN, LENGTH, Remote, start_megatron
from benchmarks.moe import MegatronMoE
from benchmarks.overlap import LATENCY, ROUNDS, SHARE
from mindspeed_adapter import platforms
from mindspeed_adapter.ops.deferred import deferring
from mindspeed_adapter.parallel import turns
from mindspeed_adapter.parallel.schedules import Action, Message, Schedule
from mindspeed_adapter.patching.swap import swapped
from tests.support.ranks import free_port

RANKS, MICROBATCHES, LAYERS, VOCAB = 4, 16, 16, 512
V = Schedule(RANKS, MICROBATCHES)
SCHEDULES = {
    "1F1B": Schedule(RANKS, MICROBATCHES, chunks=1, group=RANKS),
    "1F1B, 2 virtual stages": Schedule(RANKS, MICROBATCHES, group=RANKS),
    "DualPipeV": V,
    "DualPipeV, dw-detach": dataclasses.replace(V, splits=True),
    "DualPipeV, fb-overlap": dataclasses.replace(V, overlaps=True),
    "DualPipeV, both": dataclasses.replace(V, splits=True, overlaps=True),
}
# Seconds of computing, and then: "start" so many bytes, "wait" for the n-th start, "switch", "end".
Trace = list[tuple[float, str, int]]


class Chunk(MegatronMoE):
    """An eighth of the model. `place` is "first", "middle" or "last"."""

    def __init__(self, place: str) -> None:
        self.ends = {"pre_process": place == "first", "post_process": place == "last"}
        super().__init__(expert_model_parallel_size=2, moe_alltoall_overlap_comm=True)

    def build_config(self, **options: Any) -> Any:
        return super().build_config(**options | {"num_layers": LAYERS // (2 * RANKS)})

    def build_model(self) -> torch.nn.Module:
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs

        spec = gpt_layer_specs.get_gpt_decoder_layer_specs(self.config, False, "RMSNorm")[0]
        return GPTModel(
            self.config, spec, VOCAB, LENGTH, position_embedding_type="rope", **self.ends
        )

    def run(self, kind: str) -> dict[str, Trace]:
        """A forward pass, and a backward pass that is whole ("B") or split ("I")."""
        text, module = torch.randint(VOCAB, (1, LENGTH + 1)), self.model.module
        module.set_input_tensor(torch.randn(LENGTH, 1, HIDDEN, requires_grad=True))
        with recording() as forward:
            output = self.model(text[:, :-1], None, None, labels=text[:, 1:])
        gradient = torch.randn_like(output) / LENGTH
        weights = module.decoder.parameters() if kind == "I" else ()
        with recording() as backward, deferring(weights) as work:
            output.backward(gradient)
        with recording() as rest, torch.no_grad():
            for each in work:
                each()
        return {"F": forward, kind: backward} | ({"W": rest} if work else {})


@contextmanager
def recording() -> Iterator[Trace]:
    """In the thread's own CPU time, which leaves out gloo's work and other programs' turns."""
    trace: Trace = []
    real, last = dist.all_to_all_single, [time.thread_time()]

    def note(event: str, value: int = 0) -> None:
        trace.append((time.thread_time() - last[0], event, value))
        last[0] = time.thread_time()

    def wait(work: Any, number: int) -> None:
        work.wait()
        note("wait", number)

    def start(into: Any, source: Any, arriving: list, leaving: list, group: Any, **how: Any) -> Any:
        number = sum(event == "start" for _, event, _ in trace)
        rows = max(sum(each) - each[group.rank()] for each in (arriving, leaving))
        note("start", rows * source.shape[1:].numel() * source.itemsize)
        work = real(into, source, arriving, leaving, group, **how)
        return SimpleNamespace(wait=partial(wait, work, number))

    with swapped(dist, all_to_all_single=start), swapped(turns, switch=partial(note, "switch")):
        yield trace
    note("end")


def build() -> dict[str, Chunk]:
    start_megatron(expert_model_parallel_size=2)
    return {place: Chunk(place) for place in ("first", "middle", "last")}


def record(chunks: dict[str, Chunk]) -> dict[tuple[str, str], Trace]:
    torch.manual_seed(dist.get_rank())
    chunks["middle"].run("B")  # The warm-up.
    found = defaultdict(list)
    for kind in "BI" * ROUNDS:
        for place, chunk in chunks.items():
            for name, trace in chunk.run(kind).items():
                found[place, name].append(trace)
    return {
        key: [
            (statistics.median(x[0] for x in same), *same[0][1:])
            for same in zip(*each, strict=True)
        ]
        for key, each in found.items()
    }


@dataclasses.dataclass
class Rank:
    bandwidth: float
    clock: float = 0.0
    link_free: float = 0.0
    computing: float = 0.0
    sending: float = 0.0
    waiting: float = 0.0  # For all-to-alls.

    def play(self, traces: list[Trace], input_arrives: float) -> Iterator[bool]:
        """One pass. It yields where the other pass of a step gets its turn."""
        self.clock = max(self.clock, input_arrives)
        for trace in traces:
            arrivals = []
            for seconds, event, value in trace:
                self.clock, self.computing = self.clock + seconds, self.computing + seconds
                if event == "start":
                    self.sending += (cost := LATENCY + value / self.bandwidth)
                    self.link_free = max(self.link_free, self.clock) + cost
                    arrivals.append(self.link_free)
                elif event == "wait":
                    self.waiting += max(0, arrivals[value] - self.clock)
                    self.clock = max(self.clock, arrivals[value])
                elif event == "switch":
                    yield True


def replay(
    schedule: Schedule, traces: dict[tuple[str, str], Trace], bandwidth: float
) -> list[Rank]:
    places = ["first", *["middle"] * (2 * schedule.ranks - 2), "last"]
    each = 2 // schedule.chunks

    def of(action: Action) -> list[Trace]:
        own = places[action.stage * each :][:each]
        return [traces[place, action.kind] for place in own[:: 1 if action.kind == "F" else -1]]

    ranks = [Rank(bandwidth) for _ in range(schedule.ranks)]
    programs = [deque(schedule.program(number)) for number in range(schedule.ranks)]
    posted, transfer = defaultdict(list), LATENCY + 4 * LENGTH * HIDDEN / bandwidth
    while any(programs):
        for rank, program in zip(ranks, programs, strict=True):
            while program:
                if isinstance(item := program[0], Message):
                    posted[item.name].append(rank.clock + transfer)
                elif any(len(posted[action.input]) == 1 for action in item):
                    break  # The sender has not got so far.
                else:
                    passes = deque(
                        rank.play(of(x), max(posted[x.input], default=0)) for x in item[::-1]
                    )
                    while passes:
                        if next(running := passes.popleft(), False):
                            passes.append(running)
                program.popleft()
    return ranks


def bandwidth_for(traces: dict[tuple[str, str], Trace]) -> float:
    """That at which the all-to-all would be `SHARE` of a step that hides none of it."""
    both = traces["middle", "F"] + traces["middle", "B"]
    sizes = [value for _, event, value in both if event == "start"]
    sending = sum(seconds for seconds, _, _ in both) * SHARE / (1 - SHARE)
    return sum(sizes) / (sending - len(sizes) * LATENCY)


def table(traces: dict[tuple[str, str], Trace]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, schedule in SCHEDULES.items():
        ranks = replay(schedule, traces, bandwidth := bandwidth_for(traces))
        step = max(rank.clock for rank in ranks)
        bubble = step - statistics.mean(rank.computing + rank.waiting for rank in ranks)
        hidden = 1 - sum(rank.waiting for rank in ranks) / sum(rank.sending for rank in ranks)
        rows.append(
            {
                "schedule": name,
                "modelled link": f"{1e3 * LATENCY:.0f} ms + {bandwidth / 2**20:.0f} MiB/s",
                "step (s)": round(step, 1),
                "bubble (s)": round(bubble, 2),
                "of 1F1B's (%)": round(100 * bubble / (rows[0]["bubble (s)"] if rows else bubble)),
                "all-to-all hidden (%)": round(100 * hidden, 1),
            }
        )
    return rows


def recorded() -> dict[tuple[str, str], Trace]:
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    world |= {platforms.VARIABLE: "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [Remote(build, world | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    with ranks[0], ranks[1], ThreadPoolExecutor() as pool:
        first, _ = pool.map(lambda rank: rank(record), ranks)
    return first


def measure() -> list[dict[str, Any]]:
    return table(recorded())
