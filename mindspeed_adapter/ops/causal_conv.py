"""Mamba's causal depthwise convolution, with its SiLU."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import at_least_fp32


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor | None = None) -> Tensor:
    """silu(bias + the sum over d < K of weight[:, K - 1 - d] * x[t - d]), computed in fp32.

    x: [S, B, C]. weight: [C, K]. bias: [C]. positions: [S], how far into its document each token
    lies. No token sees an earlier document. Returns [S, B, C] in x's dtype.
    """
    return _CausalConv.apply(x, weight, bias, positions)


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
        return F.silu(_convolve(x, taps, bias, positions), inplace=True).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, taps, bias, positions = ctx.saved_tensors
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
        return grad_x.to(x.dtype), grad_weight.to(bias.dtype), grad_bias.to(bias.dtype), None
