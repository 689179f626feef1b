"""Mamba's causal depthwise convolution, with its SiLU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import at_least_fp32, use_kernel


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor | None = None) -> Tensor:
    """silu(bias + the sum over d < K of weight[:, K - 1 - d] * x[t - d]), computed in fp32.

    x: [S, B, C]. weight: [C, K]. bias: [C]. positions: [S], how far into its document each token
    lies. No token sees an earlier document. Returns [S, B, C] in x's dtype.
    """
    if positions is None and x.dtype == weight.dtype and use_kernel("causal_conv", x):
        return _Depthwise.apply(x, weight, bias)
    return _CausalConv.apply(x, weight, bias, positions)


class _Depthwise(torch.autograd.Function):
    """The NPU's convolution, which knows no documents. Keeps only the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        out = torch.ops.aten.convolution(*_operands(x, weight), bias, *_geometry(weight))
        # Detached, so that autograd sees no view, and a halo can be written into it.
        return F.silu(out, inplace=True).squeeze(2).permute(2, 0, 1).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, bias = ctx.saved_tensors
        operands, geometry = _operands(x, weight), _geometry(weight)
        out = torch.ops.aten.convolution(*operands, bias, *geometry)
        grad = torch.ops.aten.silu_backward(grad.permute(1, 2, 0)[:, :, None].contiguous(), out)
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            grad, *operands, bias.shape, *geometry, [True] * 3
        )
        return grad_x[:, :, 0, -len(x) :].permute(2, 0, 1), grad_weight.view_as(weight), grad_bias


def _operands(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """An image of one row, [B, C, 1, K - 1 + S], and its filters."""
    return F.pad(x.permute(1, 2, 0), (weight.shape[1] - 1, 0))[:, :, None], weight[:, None, None]


def _geometry(weight: Tensor) -> tuple:
    """Stride, padding, dilation, whether it is transposed, output padding, and groups."""
    return [1, 1], [0, 0], [1, 1], False, [0, 0], len(weight)


def _shifts(x: Tensor, width: int, positions: Tensor | None) -> Iterator[tuple[int, Tensor | None]]:
    """Each distance d > 0, and which of the tokens from d on may look that far back."""
    for distance in range(1, min(width, len(x))):
        yield distance, None if positions is None else positions[distance:, None, None] >= distance


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def _convolve(x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor | None) -> Tensor:
    """taps: [K, C]. A few shifted sums need no transposed copy of x."""
    out = torch.addcmul(bias, x, taps[-1])
    for distance, mask in _shifts(x, len(taps), positions):
        out[distance:].addcmul_(_masked(x[:-distance], mask), taps[-1 - distance])
    return out


class _CausalConv(torch.autograd.Function):
    """Keeps only the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, positions: Any) -> Tensor:
        taps = at_least_fp32(weight).T.contiguous()
        ctx.save_for_backward(x, taps, bias, positions)
        return F.silu(_convolve(at_least_fp32(x), taps, bias, positions), inplace=True).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        saved, taps, bias, positions = ctx.saved_tensors
        x = at_least_fp32(saved)  # Once: an NPU would promote a copy for each call.
        out = _convolve(x, taps, bias, positions)
        grad = torch.ops.aten.silu_backward.grad_input(at_least_fp32(grad), out, grad_input=out)
        grad_x, grad_taps, product = grad * taps[-1], torch.zeros_like(taps), grad * x
        torch.sum(product, (0, 1), out=grad_taps[-1])
        for distance, mask in _shifts(x, len(taps), positions):
            reached = _masked(grad[distance:], mask)
            grad_x[:-distance].addcmul_(reached, taps[-1 - distance])
            torch.mul(reached, x[:-distance], out=product[distance:])
            torch.sum(product[distance:], (0, 1), out=grad_taps[-1 - distance])
        grad_weight, grad_bias = grad_taps.T, grad.sum((0, 1))
        return grad_x.to(saved.dtype), grad_weight.to(bias.dtype), grad_bias.to(bias.dtype), None
