"""Ulysses: trading a share of the tokens for a share of the heads, and back."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.parallel.layout import TokenLayout, orders


@dataclass(frozen=True)
class Ulysses:
    """The exchanges among each `degree` consecutive ranks of `group`."""

    group: dist.ProcessGroup
    degree: int
    layout: TokenLayout

    def split_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """[S, B, heads, D] to [S * degree, B, heads / degree, D], in order, in one exchange.

        KV heads are repeated only until `degree` divides their number.
        """
        copies = self.degree // math.gcd(key.shape[2], self.degree)
        if copies > 1:
            key, value = (x[:, :, :, None].expand(-1, -1, -1, copies, -1) for x in (key, value))
        parts = [_by_rank(x, self.degree) for x in (query, key, value)]
        joined = _Exchange.apply(torch.cat(parts, -1).flatten(0, 1), self, True)
        pieces = zip(
            joined.split([x.shape[-1] for x in parts], -1), (query, key, value), strict=True
        )
        return [piece.unflatten(-1, (-1, x.shape[-1])) for piece, x in pieces]

    def join_heads(self, out: Tensor) -> Tensor:
        """The inverse, for the attention's output."""
        parts = _Exchange.apply(out, self, False).unflatten(0, (self.degree, -1))
        return parts.permute(1, 2, 0, 3, 4).flatten(2, 3)

    def exchange(self, x: Tensor, is_inward: bool) -> Tensor:
        """Inward, the i-th slice of `x` goes to the i-th rank, and what arrives is sorted."""
        first = self.group.rank() // self.degree * self.degree
        ranks, everyone = range(first, first + self.degree), range(self.group.size())
        order, inverse = orders(self.layout, ranks, x.device)
        x = x.contiguous() if is_inward else x.index_select(0, inverse)
        # Sending nothing to the other ranks saves a group, which all ranks would have to make.
        rows = [len(x) // self.degree * (rank in ranks) for rank in everyone]
        splits = None if ranks == everyone else rows
        dist.all_to_all_single(received := torch.empty_like(x), x, splits, splits, self.group)
        return received.index_select(0, order) if is_inward else received


def _by_rank(x: Tensor, degree: int) -> Tensor:
    """[S, B, ...] to [degree, S, B, the rest]."""
    return x.reshape(*x.shape[:2], degree, -1).permute(2, 0, 1, 3)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ulysses: Ulysses, is_inward: bool) -> Tensor:
        ctx.ulysses, ctx.is_inward = ulysses, is_inward
        return ulysses.exchange(x, is_inward)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.ulysses.exchange(grad, not ctx.is_inward), None, None
