"""Matmuls over consecutive groups of rows, each group with a weight of its own.

The NPU operator has no derivative, so the backward here serves both implementations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops import mxfp8
from mindspeed_adapter.ops.dispatch import HALF, use_kernel
from mindspeed_adapter.ops.linear import accumulates, add_product
from mindspeed_adapter.ops.mxfp8 import E4M3, E8M0, Matrix, Recipe


@dataclass(frozen=True)
class Groups:
    """The rows in each group: `sizes` on the host, and `counts`, [G] int64, on the device."""

    sizes: list[int]
    counts: Tensor


def grouped_matmul(x: Tensor, weights: Sequence[Tensor], groups: Groups) -> Tensor:
    """Each group of rows times its weight's transpose.

    x: [M, K]. weights: G of [N, K]. Returns [M, N].
    """
    return GroupedMatmul(weights, groups)(x)


class GroupedMatmul:
    """One `grouped_matmul`, whose weight gradients are a node of their own in the graph.

    Autograd runs nodes in the reverse order of their making. So the earlier this is constructed
    before it is called, the later the weight gradients come after the input's.
    """

    def __init__(
        self, weights: Sequence[Tensor], groups: Groups, recipe: Recipe | None = None
    ) -> None:
        self.weights, self.shared = weights, (groups, recipe)
        self.operands: list[tuple[Tensor, Tensor]] = []
        self.link = _WeightGradients.apply(self.operands, self.shared, *weights)

    def __call__(self, x: Tensor) -> Tensor:
        return _Product.apply(self.operands, self.shared, self.link, x, *self.weights)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operands: list, shared: tuple, link: Tensor, x: Tensor, *weights: Tensor
    ) -> Tensor:
        x = x.contiguous()
        ctx.operands, ctx.shared, ctx.weights = operands, shared, weights
        ctx.save_for_backward(x if link.requires_grad else None, *weights)
        return _product(x, weights, True, *shared)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weights = ctx.saved_tensors[0], ctx.weights
        grad = grad.contiguous()
        if x is not None:
            ctx.operands[:] = [(grad, x)]
        grad_x = _product(grad, weights, False, *ctx.shared) if ctx.needs_input_grad[3] else None
        return None, None, None, grad_x, *[None] * len(weights)


class _WeightGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operands: list, shared: tuple, *weights: Tensor) -> Tensor:
        ctx.operands, ctx.shared, ctx.weights = operands, shared, weights
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None) -> tuple:
        (grad, x), weights, (groups, recipe) = ctx.operands.pop(), ctx.weights, ctx.shared
        if not all(map(accumulates, weights)):
            return None, None, *_weight_gradients(grad, x, groups, recipe)
        # One call a group: the totals lie apart, where Megatron's gradient buffer has them.
        sizes, ends = groups.sizes, groups.counts.split(1)
        pieces = zip(weights, grad.split(sizes), x.split(sizes), ends, strict=True)
        for weight, left, right, end in pieces:
            add_product(weight.main_grad, weight.accumulation_kernel, left, right, end, recipe)
        return None, None, *[None] * len(weights)


def _use_kernel(x: Tensor, width: int, groups: Groups) -> bool:
    if len(groups.sizes) == 1 or not len(x):  # One plain matmul, or none: no reason to warn.
        return False
    limits = {
        "at most 128 groups": len(groups.sizes) <= 128,
        "widths below 65536": max(x.shape[1], width) < 65536,
    }
    return use_kernel("grouped_matmul", x, limits)


def _product(
    x: Tensor, weights: tuple[Tensor, ...], is_forward: bool, groups: Groups, recipe: Recipe | None
) -> Tensor:
    """`x` is the input, or else the output's gradient."""
    if recipe is None or not len(x):
        return _multiply(x, [weight.t() if is_forward else weight for weight in weights], groups)
    if mxfp8.has_kernel(x):
        right = mxfp8.matrix(weights, recipe, is_forward)
        left = mxfp8.quantized(x, -1, right.partner, True)
        return _quantized_kernel(left, right, groups.counts.cumsum(0), x.dtype, group_type=0)
    # One weight at a time, since rounding needs several times its size.
    matrices = [mxfp8.matrix(weight, recipe, is_forward) for weight in weights]
    return _multiply(
        mxfp8.rounded(x, -1, matrices[0].partner), [m.values for m in matrices], groups
    )


def _multiply(x: Tensor, matrices: list[Tensor], groups: Groups) -> Tensor:
    """x: [M, K]. matrices: G of [K, N]. Returns [M, N]."""
    width = matrices[0].shape[1]
    if _use_kernel(x, width, groups):
        return _kernel(x, matrices, groups, group_type=0)
    out = x.new_empty(len(x), width)
    pieces = zip(out.split(groups.sizes), x.split(groups.sizes), matrices, strict=True)
    for into, rows, matrix in pieces:
        _mm(into, rows, matrix)
    return out


def _weight_gradients(
    grad: Tensor, x: Tensor, groups: Groups, recipe: Recipe | None
) -> Sequence[Tensor]:
    """grad: [M, N]. x: [M, K]. Returns G of [N, K]. MXFP8's blocks start anew in each group."""
    dtypes = (recipe.gradient, E4M3) if recipe and recipe.wgrad and len(x) else ()
    if dtypes and not mxfp8.has_kernel(x):
        grad, x = (
            torch.cat(
                [mxfp8.rounded(rows, 0, dtype) for rows in each.split(groups.sizes) if len(rows)]
            )
            for each, dtype in zip((grad, x), dtypes, strict=True)
        )
        dtypes = ()
    if dtypes:
        ends, quantize = groups.counts.cumsum(0), torch.ops.npu.npu_grouped_dynamic_mx_quant
        grads, inputs = (
            Matrix(*quantize(each, ends.int(), dst_type=dtype))
            for each, dtype in zip((grad, x), dtypes, strict=True)
        )
        out = _quantized_kernel(grads.t(), inputs, ends, x.dtype, group_type=2).unbind()
    elif _use_kernel(x, grad.shape[1], groups):
        out = _kernel(grad.t(), [x], groups, group_type=2).unbind()
    else:
        out = x.new_empty(len(groups.sizes), grad.shape[1], x.shape[1]).unbind()
        pieces = zip(out, grad.split(groups.sizes), x.split(groups.sizes), strict=True)
        for into, left, right in pieces:
            _mm(into, left.t(), right)
    # Nothing says what the kernel leaves for a group with no rows.
    if idle := [each for each, size in zip(out, groups.sizes, strict=True) if not size]:
        torch._foreach_zero_(idle)
    return out


def _kernel(x: Tensor, others: list[Tensor], groups: Groups, group_type: int) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul(
        [x],
        others,
        group_list=groups.counts,
        group_list_type=1,
        group_type=group_type,
        split_item=3,
    )[0]


def _quantized_kernel(
    left: Matrix, right: Matrix, ends: Tensor, dtype: torch.dtype, group_type: int
) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul(
        [left.values],
        [right.values],
        scale=[right.scales],
        per_token_scale=[left.scales],
        group_list=ends,
        group_type=group_type,
        split_item=3,
        output_dtype=dtype,
        scale_dtype=E8M0,
        per_token_scale_dtype=E8M0,
    )[0]


def _mm(into: Tensor, left: Tensor, right: Tensor) -> None:
    if not left.numel():
        return
    if into.dtype in HALF and into.is_cpu:  # The cpu platform speeds up only this form.
        into.copy_(left @ right)
    else:
        torch.mm(left, right, out=into)
