"""Tensor-parallel matmuls in chunks of tokens, so that one chunk computes while others are sent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops import mxfp8
from mindspeed_adapter.ops.linear import weight_gradient
from mindspeed_adapter.parallel import mc2


@dataclass(frozen=True)
class Link:
    """With `sequence_parallel`, each rank has 1 / TP of the sequence between the linear layers.

    With `fused`, an NPU's MC2 kernels take the place of the chunks, within their limits.
    A `recipe` quantises each token by itself, so the chunks change none of its results.
    """

    group: dist.ProcessGroup
    sequence_parallel: bool
    chunks: int
    fused: bool = False
    recipe: mxfp8.Recipe | None = None


def column_product(
    x: Tensor, weight: Tensor, link: Link, widths: Sequence[int] = ()
) -> tuple[Tensor, ...]:
    """x: [S, B, K], or this rank's part of S. weight: [N / TP, K]. Returns one [S, B, N / TP].

    With `widths`, each head's rows are blocks of those widths, and each kind of block is a matmul
    of its own. The results are then [S, B, heads * width], each contiguous.
    """
    return _Column.apply(x, weight, link, widths or (len(weight),))


def row_product(x: Tensor, weight: Tensor, link: Link) -> Tensor:
    """x: [S, B, K / TP]. weight: [N, K / TP]. Returns the sum, [S, B, N] or this rank's part."""
    return _Row.apply(x, weight, link)


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, link: Link, widths: Sequence[int]) -> tuple:
        ctx.link, ctx.heads, ctx.weight = link, len(weight) // sum(widths), weight
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        blocks, recipe = [weight], link.recipe
        if len(widths) > 1:  # These are copies, which no later call could reuse.
            by_head = weight.unflatten(0, (ctx.heads, -1)).split(list(widths), 1)
            blocks = [block.flatten(0, 1) for block in by_head]
            recipe = recipe and recipe._replace(reuses=False)
        return _gather_and_multiply(x, [mxfp8.matrix(b, recipe, True) for b in blocks], link)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *more: Tensor) -> tuple:
        (x, _), link = ctx.saved_tensors, ctx.link
        weight = mxfp8.matrix(ctx.weight, link.recipe, False)
        if more:
            by_head = [each.unflatten(-1, (ctx.heads, -1)) for each in (grad, *more)]
            grad = torch.cat(by_head, -1).flatten(-2)
        if x is None:
            return _multiply_and_reduce(grad, weight, link, link.chunks)(), None, None, None
        # There are two matmuls, and each hides a whole collective.
        whole = _start_gather(_rows(x), link.group) if link.sequence_parallel else lambda: _rows(x)
        grad_x = _multiply_and_reduce(grad, weight, replace(link, fused=False), 1)
        grad_weight = weight_gradient(ctx.weight, grad, whole(), link.recipe)
        return grad_x(), grad_weight, None, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, link: Link) -> Tensor:
        ctx.link, ctx.weight = link, weight
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _multiply_and_reduce(x, mxfp8.matrix(weight, link.recipe, True), link, link.chunks)()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (x, _), link = ctx.saved_tensors, ctx.link
        weight = mxfp8.matrix(ctx.weight, link.recipe, False)
        (grad_x,), chunks = _gather_and_multiply(grad, [weight], link)
        if x is None:
            return grad_x, None, None
        # One matmul, since a sum of one for each chunk would round in half precision.
        whole = chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)
        return grad_x, weight_gradient(ctx.weight, whole, x, link.recipe), None


def _gather_and_multiply(
    x: Tensor, matrices: list[Tensor], link: Link
) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """The whole sequence times each [K, N] matrix, and the gathered chunks, [TP, tokens, K]."""
    if not link.sequence_parallel:
        return tuple(x @ matrix for matrix in matrices), [x]
    ranks, rows = link.group.size(), _rows(x)
    shape = (ranks * len(x), *x.shape[1:-1], -1)
    if link.fused and len(matrices) == 1 and mc2.is_usable(rows, matrices[0], ranks):
        out, whole = mc2.gather_and_multiply(rows, matrices[0], link.group)
        return (_shaped(out, shape),), [whole]
    if link.chunks == 1:
        whole = _start_gather(rows, link.group)()
        return tuple(whole.view(shape) @ matrix for matrix in matrices), [whole]
    spans = _spans(len(rows), link.chunks)
    gathers = [_start_gather(rows[span], link.group) for span in spans]
    outs = tuple(x.new_empty(ranks * len(x), *x.shape[1:-1], each.shape[1]) for each in matrices)
    chunks = []
    for span, gather in zip(spans, gathers, strict=True):
        chunks.append(gather().unflatten(0, (ranks, -1)))
        for out, matrix in zip(outs, matrices, strict=True):
            out.view(ranks, len(rows), -1)[:, span] = chunks[-1] @ matrix
    return outs, chunks


def _start_gather(rows: Tensor, group: dist.ProcessGroup) -> Callable[[], Tensor]:
    rows = rows.contiguous()
    whole = rows.new_empty(group.size() * len(rows), rows.shape[1])
    work = dist.all_gather_into_tensor(whole, rows, group, async_op=True)
    return _finisher(whole, [(work, rows)])


def _multiply_and_reduce(
    x: Tensor, matrix: Tensor, link: Link, chunks: int
) -> Callable[[], Tensor]:
    """Start to sum x [S, B, K] times matrix [K, N] over the ranks."""
    if link.group.size() == 1:
        return _finisher(x @ matrix, [])
    if link.fused and link.sequence_parallel and mc2.is_usable(_rows(x), matrix, link.group.size()):
        out = mc2.multiply_and_scatter(_rows(x), matrix, link.group)
        return _finisher(_shaped(out, (-1, *x.shape[1:-1], matrix.shape[1])), [])
    if chunks == 1 and not link.sequence_parallel:
        out = x @ matrix
        return _finisher(out, [(dist.all_reduce(out, group=link.group, async_op=True), out)])
    shares = x.unflatten(0, (link.group.size() if link.sequence_parallel else 1, -1))
    out = x.new_empty(*shares.shape[1:-1], matrix.shape[1])
    shares, rows, transfers = shares.flatten(1, -2), _rows(out), []
    for span in _spans(len(rows), chunks):
        part = _rows(shares[:, span]) @ matrix
        if link.sequence_parallel:
            work = dist.reduce_scatter_tensor(rows[span], part, group=link.group, async_op=True)
        else:
            part = rows[span].copy_(part)
            work = dist.all_reduce(part, group=link.group, async_op=True)
        transfers.append((work, part))
    return _finisher(out, transfers)


def _finisher(result: Tensor, transfers: list[tuple[Any, Tensor]]) -> Callable[[], Tensor]:
    """Each transfer holds its source until it has been waited for."""

    def finish() -> Tensor:
        while transfers:
            transfers[0][0].wait()
            del transfers[0]
        return result

    return finish


def _spans(rows: int, chunks: int) -> list[slice]:
    chunks = min(chunks, rows)
    return [slice(rows * i // chunks, rows * (i + 1) // chunks) for i in range(chunks)]


def _shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Not a view to autograd, so that the caller may change a function's result in place."""
    return torch.ops.aten._unsafe_view(x, shape)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
