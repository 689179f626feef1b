"""Rotary position embedding."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakTensorKeyDictionary

from mindspeed_adapter.ops.dispatch import use_kernel

_negated: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate pairs among the first R channels: (i, i + R/2), or (2i, 2i + 1) if `interleaved`.

    x: [S, B, N, D]. cos, sin: [S, 1 or B, 1, R] in x's dtype, equal within a pair, and constant.
    Returns [S, B, N, D], contiguous.
    """
    _, batch, heads, _ = x.shape
    limits = {
        "a rotary width below 896": cos.shape[-1] < 896,
        "fewer than 1000 samples and heads": max(batch, heads) < 1000,
        "shared positions and samples * heads < 1000 to interleave": (
            not interleaved or (cos.shape[1] == 1 and batch * heads < 1000)
        ),
    }
    rotate = _rotate_on_npu if use_kernel("rope", x, limits) else _rotate
    return _Rope.apply(x, cos, sin, interleaved, rotate)


def _rotate_on_npu(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: int) -> Tensor:
    width = cos.shape[-1]
    mode = "interleave" if interleaved else "half"
    if sign < 0:  # Every layer has the same table.
        sin = _negated[sin] if sin in _negated else _negated.setdefault(sin, -sin)
    out = torch.ops.npu.npu_rotary_mul(x[..., :width], cos, sin, mode)
    return out if width == x.shape[-1] else torch.cat((out, x[..., width:]), dim=-1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, sign: int) -> Tensor:
    width = cos.shape[-1]
    if interleaved:
        first, second = slice(0, width, 2), slice(1, width, 2)
    else:
        first, second = slice(0, width // 2), slice(width // 2, width)
    out = x.new_empty(x.shape)
    torch.mul(x[..., :width], cos, out=out[..., :width])
    out[..., first].addcmul_(x[..., second], sin[..., first], value=-sign)
    out[..., second].addcmul_(x[..., first], sin[..., second], value=sign)
    if width < x.shape[-1]:
        out[..., width:] = x[..., width:]
    return out


class _Rope(torch.autograd.Function):
    """The gradient is the opposite rotation, so x is not kept, as torch_npu's backward would."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, rotate: Any
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved, ctx.rotate = interleaved, rotate
        return rotate(x, cos, sin, interleaved, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        cos, sin = ctx.saved_tensors
        return ctx.rotate(grad, cos, sin, ctx.interleaved, -1), None, None, None, None
