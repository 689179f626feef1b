"""An all-to-all out and back, in stages, so that one stage computes while the others are sent."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.parallel import turns


class RoundTrip:
    """Call `dispatch`, then `receive` and `reply` for each stage in turn, then `combine`.

    `sent[stage][rank]` rows go to a rank and `received[stage][rank]` come from it. Only `receive`
    and `combine` wait, and before that they give another micro-batch's pass its turn.

    The derivative of a round trip is a round trip. Autograd runs nodes in the reverse order of
    their making, so backward overlaps as forward does, and every rank issues its collectives in
    the same order, whatever the number of rows it has.
    """

    def __init__(
        self, group: dist.ProcessGroup, sent: list[list[int]], received: list[list[int]]
    ) -> None:
        self.wire = _Wire(group, sent, received)
        self.stages = range(len(sent))
        self.replies: list[Tensor] = []

    def dispatch(self, *tensors: Tensor) -> None:
        """Start every stage. Rows are ordered by stage, and then by the rank that they go to."""
        start = partial(self.wire.start_out, self.stages)
        (self.ticket,) = AsyncStep.apply(start, self.wire.finish_back, *tensors)

    def receive(self, stage: int) -> tuple[Tensor, ...]:
        """One stage's rows of each tensor, ordered by the rank that they came from."""
        finish, start = partial(self.wire.finish_out, stage), partial(self.wire.start_back, stage)
        return AsyncStep.apply(finish, start, self.ticket)

    def reply(self, stage: int, rows: Tensor) -> None:
        """Start to return a row for each one received."""
        start, finish = partial(self.wire.start_back, stage), partial(self.wire.finish_out, stage)
        self.replies += AsyncStep.apply(start, finish, rows)

    def combine(self) -> Tensor:
        """Every reply, in the order in which the rows were sent."""
        start = partial(self.wire.start_out, self.stages[::-1])
        return AsyncStep.apply(self.wire.finish_back, start, *self.replies)[0]


class AsyncStep(torch.autograd.Function):
    """The start or the end of a transfer. Its derivative is the other one of the two.

    Only an empty ticket joins a start to its end, so autograd never holds a buffer in flight.
    """

    @staticmethod
    def forward(ctx: Any, there: Callable, back: Callable, *tensors: Tensor) -> tuple:
        ctx.back, ctx.inputs = back, len(tensors)
        return there(*tensors) or (tensors[0].new_empty(0),)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, None, *(ctx.back(*grads) or [None] * ctx.inputs)


class _Wire:
    """The transfers in flight. Each holds its source until it has been waited for."""

    def __init__(
        self, group: dist.ProcessGroup, sent: list[list[int]], received: list[list[int]]
    ) -> None:
        self.group, self.sent, self.received = group, sent, received
        self.sizes = [sum(stage) for stage in sent]
        self.outward: dict[int, list[tuple[Any, Tensor, Tensor]]] = {}
        self.homeward: list[tuple[Any, Tensor, Tensor]] = []
        self.homes: list[Tensor] = []

    def start_out(self, stages: Iterable[int], *tensors: Tensor) -> None:
        pieces = [tensor.contiguous().split(self.sizes) for tensor in tensors]
        for stage in stages:
            sent, received = self.sent[stage], self.received[stage]
            self.outward[stage] = [
                self._start(_rows_like(each[stage], sum(received)), each[stage], received, sent)
                for each in pieces
            ]

    def finish_out(self, stage: int, *tickets: Tensor) -> tuple[Tensor, ...]:
        if len(self.outward) == len(self.sizes):  # The later stages arrive behind the first.
            turns.switch()
        return _finish(self.outward.pop(stage))

    def start_back(self, stage: int, *tensors: Tensor) -> None:
        self.homes = self.homes or [_rows_like(tensor, sum(self.sizes)) for tensor in tensors]
        sent, received = self.sent[stage], self.received[stage]
        for home, tensor in zip(self.homes, tensors, strict=True):
            into = home.split(self.sizes)[stage]
            self.homeward.append(self._start(into, tensor.contiguous(), sent, received))

    def finish_back(self, *tickets: Tensor) -> tuple[Tensor, ...]:
        turns.switch()
        _finish(self.homeward)
        homes, self.homes, self.homeward = self.homes, [], []
        return tuple(homes)

    def _start(
        self, into: Tensor, source: Tensor, arriving: list[int], leaving: list[int]
    ) -> tuple[Any, Tensor, Tensor]:
        work = dist.all_to_all_single(into, source, arriving, leaving, self.group, async_op=True)
        return work, into, source


def _rows_like(tensor: Tensor, rows: int) -> Tensor:
    return tensor.new_empty(rows, *tensor.shape[1:])


def _finish(transfers: Sequence[tuple[Any, Tensor, Tensor]]) -> tuple[Tensor, ...]:
    for work, _, _ in transfers:
        work.wait()
    return tuple(into for _, into, _ in transfers)
