"""Attention in which queries stay, and keys are sent: round a ring, or in one all-gather."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.attention_packed import TiledAttention, sinks_gradient
from mindspeed_adapter.ops.attention_tiles import Options, Tiles

Arrival = Callable[[], Tensor]  # Waits for a transfer, and returns what it brought.
Visit = Callable[[int, Tensor], None]  # Attends to this rank's keys and values.
VisitBack = Callable[[int, Tensor, Tensor], None]  # Adds their gradient to the last argument.


@dataclass(frozen=True)
class Ring:
    """Every `stride`-th rank of `group`. With `overlap`, transfers run behind the attention."""

    group: dist.ProcessGroup
    stride: int
    overlap: bool
    fused_update: bool = False

    @property
    def size(self) -> int:
        return self.group.size() // self.stride

    @property
    def rank(self) -> int:
        return self.group.rank() // self.stride

    def forward(self, kv: Tensor, visit: Visit) -> None:
        for step in range(self.size - 1):
            arrival = self._pass_on(kv)
            visit((self.rank - step) % self.size, kv)
            kv = arrival()
        visit((self.rank + 1) % self.size, kv)

    def backward(self, kv: Tensor, visit: VisitBack, at_home: Callable[[int], None]) -> Tensor:
        """Returns the other ranks' gradient for `kv`, which follows it one step behind.

        The work on this rank's own keys comes in two halves, to hide the first and last transfer.
        """
        arrival, gradient = self._pass_on(kv), None
        at_home(0)
        for step in range(1, self.size):
            kv = arrival()
            if step < self.size - 1:
                arrival = self._pass_on(kv)
            visit((self.rank - step) % self.size, kv, total := zero_sum(kv))
            gradient = self._pass_on(total if gradient is None else total.add_(gradient()))
        at_home(1)
        assert gradient is not None
        return gradient()

    def _pass_on(self, tensor: Tensor) -> Arrival:
        received = torch.empty_like(tensor)
        ranks, here = dist.get_process_group_ranks(self.group), self.group.rank()
        send = dist.P2POp(dist.isend, tensor, ranks[(here + self.stride) % len(ranks)], self.group)
        receive = dist.P2POp(dist.irecv, received, ranks[here - self.stride], self.group)
        return self._arrival(dist.batch_isend_irecv([send, receive]), received, tensor)

    def _arrival(self, works: list, *buffers: Tensor) -> Arrival:
        def wait() -> Tensor:
            while works:
                works.pop().wait()
            return buffers[0]  # The other is being sent, and must live until now.

        if not self.overlap:
            wait()
        return wait


class Gather(Ring):
    """All keys arrive at once. They are gathered again for backward, not kept."""

    def forward(self, kv: Tensor, visit: Visit) -> None:
        arrival = self._gather(kv)
        visit(self.rank, kv)
        for source, theirs in enumerate(arrival()):
            if source != self.rank:
                visit(source, theirs)

    def backward(self, kv: Tensor, visit: VisitBack, at_home: Callable[[int], None]) -> Tensor:
        arrival = self._gather(kv)
        at_home(0)
        every = arrival()
        totals, mine = zero_sum(every), zero_sum(kv)
        for source in range(self.size):
            if source != self.rank:
                visit(source, every[source], totals[source])
        work = dist.reduce_scatter_tensor(mine, totals.view(-1), group=self.group, async_op=True)
        arrival = self._arrival([work], mine, totals)
        at_home(1)
        return arrival()

    def _gather(self, kv: Tensor) -> Arrival:
        every = kv.new_empty(self.size, len(kv))
        work = dist.all_gather_into_tensor(every.view(-1), kv, self.group, async_op=True)
        return self._arrival([work], every, kv)


def zero_sum(like: Tensor) -> Tensor:
    """Gradients are summed, and sent, in fp32: in bf16 each rank would round them again."""
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ring: Ring,
    plan: list[list[Tiles]],
    orders: tuple[Tensor, Tensor] | None,
    options: Options,
    sinks: Tensor | None = None,
) -> Tensor:
    """query: [S, B, N, D]. key, value: [S, B, G, D or Dv].

    plan, orders: see `visible_tiles` and `chunk_order`.
    """
    return _Travelling.apply(query, key, value, sinks, ring, plan, orders or (None, None), options)


def _in_order(order: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    return [x.contiguous() if order is None else x.index_select(0, order) for x in tensors]


def _join(key: Tensor, value: Tensor) -> Tensor:
    return torch.cat((key.flatten(), value.flatten()))


def _split(kv: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return kv[: key.numel()].view(key.shape), kv[key.numel() :].view(value.shape)


class _Travelling(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        ring: Ring,
        plan: list[list[Tiles]],
        orders: tuple,
        options: Options,
    ) -> Tensor:
        query, key, value = _in_order(orders[0], query, key, value)
        attention = TiledAttention(query, key, value, options, ring.fused_update)
        if sinks is not None:  # Once, as a first tile that has no values.
            attention.lse.copy_(sinks)

        def visit(source: int, kv: Tensor) -> None:
            for tiles in plan[source]:
                attention.forward(tiles, query, *_split(kv, key, value))

        ring.forward(_join(key, value), visit)
        out, lse = attention.result(query.dtype)
        # The next layer keeps the output too, so it is kept in that layer's order.
        (out,) = _in_order(orders[1], out)
        ctx.save_for_backward(sinks, key, value, query, out, lse)
        ctx.settings = (attention, ring, plan, orders)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        attention, ring, plan, orders = ctx.settings
        sinks, key, value, query, out, lse = ctx.saved_tensors
        out, grad = _in_order(orders[0], out, grad)
        row = (query, out, lse, grad)
        own = _join(key, value)
        dq, dkv = zero_sum(query), zero_sum(own)

        def add(calls: list[Tiles], kv: Tensor, total: Tensor) -> None:
            for tiles in calls:
                sums = (dq, *_split(total, key, value))
                attention.backward(tiles, row, _split(kv, key, value), sums)

        others = ring.backward(
            own,
            lambda source, kv, total: add(plan[source], kv, total),
            lambda half: add(plan[ring.rank][half::2], own, dkv),
        )
        dk, dv = _split(dkv.add_(others).to(key.dtype), key, value)
        grads = _in_order(orders[1], dq.to(grad.dtype), dk, dv)
        return *grads, sinks_gradient(sinks, out, lse, grad), None, None, None, None
