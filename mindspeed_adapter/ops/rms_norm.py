"""RMSNorm."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import at_least_fp32, use_kernel


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight, computed in fp32.

    x: [..., H]. weight: [H]. Returns [..., H] in x's dtype.
    """
    limits = {
        "2 to 8 dimensions": 2 <= x.dim() <= 8,
        "a weight in fp32 or the input's dtype": weight.dtype in (x.dtype, torch.float32),
    }
    if use_kernel("rms_norm", x, limits):
        return torch.ops.npu.npu_rms_norm(x, weight, epsilon=eps)[0]
    return _RMSNorm.apply(x, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x + residual, and its `rms_norm`. An NPU then reads the sum one time fewer."""
    is_alike = x.dtype == residual.dtype == weight.dtype and x.shape == residual.shape
    if is_alike and use_kernel("add_rms_norm", x, {"2 to 8 dimensions": 2 <= x.dim() <= 8}):
        return _AddRMSNorm.apply(x, residual, weight, eps)
    return (total := x + residual), rms_norm(total, weight, eps)


class _AddRMSNorm(torch.autograd.Function):
    """torch_npu's operator has no derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple:
        normed, rstd, total = torch.ops.npu.npu_add_rms_norm(x, residual, weight, eps)
        ctx.save_for_backward(total, weight, rstd)
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_total: Tensor | None, grad: Tensor | None) -> tuple:
        if grad is None:
            return grad_total, grad_total, None, None
        total, weight, rstd = ctx.saved_tensors
        grad_x, grad_weight = torch.ops.npu.npu_rms_norm_backward(grad, total, weight, rstd)
        if grad_total is not None:
            grad_x.add_(grad_total)
        return grad_x, grad_x, grad_weight.to(weight.dtype), None


class _RMSNorm(torch.autograd.Function):
    """Keeps only the input and one number a row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = at_least_fp32(x)
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        rstd = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, rstd)
        return (wide * rstd).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, rstd = ctx.saved_tensors
        width = x.shape[-1]
        gain = weight.to(rstd.dtype)
        normed = x * rstd
        product = (grad * normed).reshape(-1, width)
        along_x = (product @ gain).view_as(rstd)
        grad_x = (grad * gain).addcmul_(normed, along_x, value=-1 / width).mul_(rstd)
        return grad_x.to(x.dtype), product.sum(0).to(weight.dtype), None
