"""Mamba2's gated, grouped RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import at_least_fp32, use_kernel


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    """The RMSNorm of x * silu(gate), over each of `groups` runs of channels.

    x, gate: [..., F]. weight: [F]. Returns [..., F] in x's dtype.
    """
    x, gate, weight = (each.unflatten(-1, (groups, -1)) for each in (x, gate, weight))
    # In fp16 the product could overflow before it is normalised.
    is_fused = x.dtype == weight.dtype != torch.float16 and use_kernel("gated_norm", x)
    return (_OnKernel if is_fused else _GatedNorm).apply(x, gate, weight, eps).flatten(-2)


class _OnKernel(torch.autograd.Function):
    """The product in the inputs' dtype, and torch_npu's RMSNorm, which has one weight for all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        shared = weight[0] if len(weight) == 1 else torch.ones_like(weight[0])
        out, rstd = torch.ops.npu.npu_rms_norm(F.silu(gate).mul_(x), shared, eps)
        ctx.save_for_backward(x, gate, weight, shared, rstd)
        return out if len(weight) == 1 else out.mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, gate, weight, shared, rstd = ctx.saved_tensors
        gated = (opened := F.silu(gate)) * x
        weighted = grad if len(weight) == 1 else grad * weight
        grad_gated, grad_weight = torch.ops.npu.npu_rms_norm_backward(weighted, gated, shared, rstd)
        if len(weight) > 1:  # A matmul with rstd sums over the tokens.
            by_group = gated.mul_(grad).flatten(0, -3).transpose(0, 1)
            grad_weight = rstd.to(x.dtype).view(-1, len(weight), 1).permute(1, 2, 0).bmm(by_group)
        grad_x = opened.mul_(grad_gated)
        grad_gate = torch.ops.aten.silu_backward(grad_gated.mul_(x), gate)
        return grad_x, grad_gate, grad_weight.view_as(weight).to(weight.dtype), None


class _GatedNorm(torch.autograd.Function):
    """Keeps the inputs and one number a group. The NPU's RMSNorm would keep their product too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        gated = F.silu(at_least_fp32(gate)).mul_(x)
        norm = torch.linalg.vector_norm(gated, dim=-1, keepdim=True)
        rstd = norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gate, weight, rstd)
        return gated.mul_(rstd).mul_(weight).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, gate, weight, rstd = ctx.saved_tensors
        gate = at_least_fp32(gate)
        opened = F.silu(gate)
        normed = (opened * x).mul_(rstd)
        product = grad * normed
        grad_weight = product.reshape(-1, *weight.shape).sum(0)
        along = product.mul_(weight).mean(-1, keepdim=True)
        grad_gated = normed.mul_(along.neg_()).addcmul_(grad, weight).mul_(rstd)
        grad_x = opened.mul_(grad_gated)
        grad_gate = grad_gated.mul_(x)
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_x.to(x.dtype), grad_gate.to(x.dtype), grad_weight.to(weight.dtype), None
