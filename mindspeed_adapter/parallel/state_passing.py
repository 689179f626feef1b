"""Mamba and delta nets over a sequence whose contiguous slices lie on the ranks of a group.

Only the convolution's halo and the scan's boundary states are sent, whatever the length.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.causal_conv import causal_conv
from mindspeed_adapter.ops.delta_rule import delta_rule, transition
from mindspeed_adapter.ops.ssd import Scan
from mindspeed_adapter.parallel.round_trip import AsyncStep


def context_parallel_conv(
    x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor | None, group: dist.ProcessGroup
) -> Tensor:
    """This rank's rows of `causal_conv` over the whole sequence. x: [S / CP, B, C]."""
    reach = weight.shape[1] - 1
    if group.size() == 1 or not reach:
        return causal_conv(x, weight, bias, positions)
    tails = Gathering(x[-reach:], group)
    out = causal_conv(x, weight, bias, positions)
    # A slice may be shorter than the halo, which then spans several ranks.
    halo = tails.wait()[: group.rank()].flatten(0, 1)[-reach:]
    if positions is not None:
        positions = F.pad(positions[:reach], (len(halo), 0))
    head = causal_conv(torch.cat((halo, x[:reach])), weight, bias, positions)
    out[:reach] = head[len(halo) :]
    return out


def context_parallel_scan(scan: Scan, group: dist.ProcessGroup) -> Tensor:
    """This rank's rows of the scan over the whole sequence, from the scan of its own slice."""
    if group.size() == 1:
        return scan.output(scan.local_output(), None)
    boundaries = Gathering(torch.cat((scan.final.flatten(2), scan.decay.flatten(2)), 2), group)
    local = scan.local_output()
    earlier = boundaries.wait()[: group.rank()]
    # An empty sum is the first rank's zero state. It also keeps that rank in the graph, so that
    # it joins the others' collective in backward.
    state = earlier[:1, ..., :-1].sum(0)
    for each in earlier[1:]:
        state = torch.addcmul(each[..., :-1], each[..., -1:], state)
    return scan.output(local, state)


def context_parallel_delta_rule(
    q: Tensor, *inputs: Tensor, group: dist.ProcessGroup, **options: Any
) -> Tensor:
    """This rank's rows of `delta_rule` over the whole sequence."""
    if group.size() == 1:
        return delta_rule(q, *inputs, **options)
    earlier = Gathering(transition(*inputs, **options), group).wait()[: group.rank()]
    kept, added = earlier[..., : q.shape[-1]], earlier[..., q.shape[-1] :]
    state = added[:1].sum(0)  # As above.
    for at in range(1, len(earlier)):
        state = kept[at] @ state + added[at]
    return delta_rule(q, *(*inputs, state), **options)


class Gathering:
    """An all-gather that runs until `wait`, which returns [ranks, ...].

    Autograd visits later nodes first. So in backward the reduce-scatter starts at `wait`'s node,
    and runs during the backward of whatever was computed in between.
    """

    def __init__(self, x: Tensor, group: dist.ProcessGroup) -> None:
        self.flight = _Flight(group)
        gather = partial(self.flight.start, dist.all_gather_into_tensor, (group.size(), *x.shape))
        self.scatter = partial(self.flight.start, dist.reduce_scatter_tensor, x.shape)
        (self.ticket,) = AsyncStep.apply(gather, self.flight.finish, x)

    def wait(self) -> Tensor:
        return AsyncStep.apply(self.flight.finish, self.scatter, self.ticket)[0]


class _Flight:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.running: list[tuple[Any, Tensor, Tensor]] = []

    def start(self, collective: Any, shape: tuple[int, ...], source: Tensor) -> None:
        source, result = source.contiguous(), source.new_empty(shape)
        work = collective(result.view(-1), source.view(-1), group=self.group, async_op=True)
        self.running.append((work, source, result))

    def finish(self, ticket: Tensor) -> tuple[Tensor]:
        work, _, result = self.running.pop()
        work.wait()
        return (result,)
