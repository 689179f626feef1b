"""The order of a pipeline's passes on each rank, and of the messages between the ranks."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# A forward pass, a whole backward pass, and the two parts of one: for the input and the weights.
# The times only decide in which order messages are posted.
TIMES = {"F": 2, "B": 4, "I": 3, "W": 1}


class Action(NamedTuple):
    kind: str
    stage: int  # Counted along the model, virtual stages included.
    microbatch: int

    @property
    def input(self) -> tuple[bool, int, int]:
        """The name of what it waits for: whether that is a gradient, the stage, the micro-batch."""
        return self.kind != "F", self.stage, self.microbatch

    @property
    def output(self) -> tuple[bool, int, int]:
        return self.kind != "F", self.stage + (1 if self.kind == "F" else -1), self.microbatch


class Message(NamedTuple):
    name: tuple[bool, int, int]
    source: int
    target: int


Step = tuple[Action, ...]  # One action, or a forward and a backward pass that overlap.


@dataclass(frozen=True)
class Schedule:
    ranks: int
    microbatches: int
    chunks: int = 2
    group: int = 0  # The micro-batches that 1F1B takes through a chunk in a row. 0 is DualPipeV.
    splits: bool = False
    overlaps: bool = False
    forward_only: bool = False

    def stages(self, rank: int) -> list[int]:
        if not self.group:
            return [rank, 2 * self.ranks - 1 - rank]
        return [rank + chunk * self.ranks for chunk in range(self.chunks)]

    def steps(self, rank: int) -> Iterator[Step]:
        stages, counts, split = self.stages(rank), Counter[tuple[bool, str]](), deque[Action]()
        for word in self._1f1b(rank) if self.group else self._dualpipev(rank):
            step = []
            for kind, chunk in ((part[0], part[1:]) for part in word.split("+")):
                if kind == "W":
                    step += [split.popleft()._replace(kind="W")] if split else []
                    continue
                microbatch = counts[kind == "F", chunk]
                counts[kind == "F", chunk] += 1
                if microbatch < self.microbatches and (kind == "F" or not self.forward_only):
                    kind = "B" if kind == "I" and not self.splits else kind
                    step.append(Action(kind, stages[int(chunk)], microbatch))
                    split += step[-1:] * (kind == "I")
            yield from [tuple(step)] if step else []

    def _dualpipev(self, rank: int) -> list[str]:
        """DeepSeek's order. With too few micro-batches, `steps` leaves the others out."""
        near, far = rank + 1, self.ranks - rank - 1
        start = ["F0"] * 2 * far + ["F0", "F1"] * near + ["I1", "W", "F1"] * far
        steady = ["F0 B1", "F1 B0"] * (max(self.microbatches - 2 * self.ranks, 0) + near)
        steady += ["B1", "F1 B0"] * far
        # Overlapped passes hold each other's results back. So the pairs that a neighbour waits for
        # as the pipeline fills and drains stay apart, and the others send before their "W".
        pairs = [n for n, word in enumerate(steady) if " " in word]
        for n in pairs[self.ranks // 2 : len(pairs) - self.ranks + 1] if self.overlaps else ():
            steady[n] = steady[n].replace(" B", "+I") + " W"
        ending = ["B1", "B0"] * near
        ending[near:] = (word.replace("B", "I") for word in ending[near:])
        return start + " ".join(steady).split() + ending + ["W", "I0"] * far + ["W"] * near

    def _1f1b(self, rank: int) -> list[str]:
        """Megatron's order, with or without virtual stages. `steps` leaves out the padding."""
        left, far = range(self.microbatches, 0, -self.group), self.ranks - rank - 1
        sizes = (max(min(count, self.group), self.ranks) for count in left)
        order = [c for size in sizes for c in range(self.chunks) for _ in range(size)]
        lead = far if self.chunks == 1 else 2 * far + (self.chunks - 1) * self.group
        turns = [(2 * n, f"F{chunk}") for n, chunk in enumerate(order)]
        turns += [(2 * (n + lead) + 1, f"B{self.chunks - 1 - c}") for n, c in enumerate(order)]
        return [word for _, word in sorted(turns)]

    def program(self, rank: int, posts_early: bool = True) -> list[Step | Message]:
        """A rank's steps and messages, in its share of one order that all the ranks agree on.

        So no rank waits for ever, even if each message blocks both of its ends until it is over.
        With `posts_early`, a message that arrives during a step is posted before that step.
        """
        owners = {stage: each for each in range(self.ranks) for stage in self.stages(each)}
        queues = [deque(self.steps(each)) for each in range(self.ranks)]
        clocks, ready = [0] * self.ranks, dict[tuple, int]()
        found: list[tuple[tuple, Step | Message]] = []
        while any(queues):
            for each, queue in enumerate(queues):
                while queue:
                    passes = [x for x in queue[0] if x.kind != "W"]
                    ends = ((False, 0), (True, len(owners) - 1))
                    inputs = [x.input for x in passes if x.input[:2] not in ends]
                    if not all(name in ready for name in inputs):
                        break
                    step, start = queue.popleft(), max([clocks[each], *(ready[x] for x in inputs)])
                    end = clocks[each] = start + sum(TIMES[x.kind] for x in step)
                    found += [((end, 0) if posts_early else (start, 2), step)] * (each == rank)
                    for name in (x.output for x in passes):
                        ready[name], target = end, owners.get(name[1], each)
                        if target != each and rank in (each, target):
                            found.append(((end, 1, name), Message(name, each, target)))
        return [item for _, item in sorted(found)]

    def recomputed(self, rank: int) -> set[tuple[int, int]]:
        """The fewest passes to recompute, so that at most `ranks * chunks` keep activations."""
        actions = [action for step in self.steps(rank) for action in step]
        needed = {action[1:]: n for n, action in enumerate(actions) if action.kind in "BI"}
        kept, dropped = set(), set()
        for action in (x for x in actions if x.kind != "W"):
            kept.add(action[1:])
            if len(kept) > self.ranks * self.chunks:
                dropped.add(last := max(kept - {action[1:]}, key=needed.__getitem__))
                kept.remove(last)
            if action.kind != "F":
                kept.remove(action[1:])
        return dropped
