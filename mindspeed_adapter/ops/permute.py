"""Copying tokens into the order of their experts, and summing the results back.

Each is the other's derivative, so backward keeps only the places.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import use_kernel


def permute(tokens: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A copy of each token for each of its keys, sorted by key. Only the first `count` are kept.

    tokens: [T, H]. keys: [T, k] integers. Returns the rows, [count, H], and each copy's place
    among them, [T, k] int32. A place of `count` or more is a copy that was dropped.
    """
    return _Permute.apply(tokens, keys, count)


def unpermute(rows: Tensor, places: Tensor) -> Tensor:
    """The sum of each token's rows.

    rows: [count, H]. places: [T, k], from `permute`. Returns [T, H].
    """
    return _Unpermute.apply(rows, places)


def permute_scalars(values: Tensor, places: Tensor, count: int) -> Tensor:
    """One number for each copy, in the order of the rows. values: [T, k]. Returns [count]."""
    values = values.flatten()
    placed = torch.empty_like(values).scatter_(0, places.flatten().long(), values)
    return placed if count == len(placed) else placed[:count]


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows, places = _spread(tokens, keys, count)
        ctx.save_for_backward(places)
        ctx.mark_non_differentiable(places)
        ctx.set_materialize_grads(False)
        return rows, places

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, None, None]:
        return _sum(grad, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.count = len(rows)
        return _sum(rows, places)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # As keys, the places have no ties, so the order does not rest on how ties are broken.
        (places,) = ctx.saved_tensors
        return _spread(grad, places, ctx.count)[0], None


def _use_kernel(tensor: Tensor, keys: Tensor, count: int) -> bool:
    limits = {
        "a top-k below 512": keys.shape[1] < 512,
        "fewer than 16777215 copies": keys.numel() < 16777215,
    }
    return count > 0 and use_kernel("permute", tensor, limits)  # No rows: no reason to warn.


def _spread(tokens: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if _use_kernel(tokens, keys, count):
        rows, places = torch.ops.npu.npu_moe_token_permute(tokens, keys)
        # It could drop copies itself, but the places that it would give them are undocumented.
        return rows if count == len(rows) else rows[:count].clone(), places.view_as(keys)
    # An A2 or A3 sorts only floats on its AI Cores. A key is an expert's or a copy's number.
    order = (keys.float() if keys.numel() <= 2**24 else keys).flatten().argsort(stable=True)
    ranks = torch.arange(len(order), dtype=torch.int32, device=order.device)
    places = torch.empty_like(ranks).scatter_(0, order, ranks)
    return tokens.index_select(0, order[:count] // keys.shape[1]), places.view_as(keys)


def _sum(rows: Tensor, places: Tensor) -> Tensor:
    count = len(rows)
    if not count:
        return rows.new_zeros(len(places), rows.shape[1])
    if count < places.numel():
        rows = F.pad(rows, (0, 0, 0, places.numel() - count))
    if _use_kernel(rows, places, count):
        # Without weights the kernel sums nothing.
        ones = _ones(places.shape, rows.dtype, rows.device) if places.shape[1] > 1 else None
        return torch.ops.npu.npu_moe_token_unpermute(rows, places.flatten(), ones)
    return F.embedding_bag(places, rows.detach().contiguous(), mode="sum")


@functools.lru_cache(maxsize=4)
def _ones(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(shape, dtype=dtype, device=device)
