"""Mamba2's gated, grouped RMSNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import at_least_fp32


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    """The RMSNorm of x * silu(gate), in fp32, over each of `groups` runs of channels.

    x, gate: [..., F]. weight: [F]. Returns [..., F] in x's dtype.
    """
    x, gate, weight = (each.unflatten(-1, (groups, -1)) for each in (x, gate, weight))
    return _GatedNorm.apply(x, gate, weight, eps).flatten(-2)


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
