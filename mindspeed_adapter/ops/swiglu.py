"""SwiGLU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import use_kernel


def swiglu(x: Tensor) -> Tensor:
    """silu(first half) * second half.

    x: [..., 2F]. Returns [..., F].
    """
    if x.shape[-1] % 2:
        raise ValueError(f"swiglu needs an even width, and got {x.shape[-1]}")
    if use_kernel("swiglu", x):
        return torch.ops.npu.npu_swiglu(x.contiguous(), dim=-1)
    return _SwiGLU.apply(x)


class _SwiGLU(torch.autograd.Function):
    """Keeps only the input, and writes both halves of its gradient in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.tensor_split(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        gate, up = x.tensor_split(2, dim=-1)
        grad_x = x.new_empty(x.shape)
        grad_gate, grad_up = grad_x.tensor_split(2, dim=-1)
        torch.mul(grad, up, out=grad_gate)
        torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        torch.ops.aten.silu.out(gate, out=grad_up).mul_(grad)
        return grad_x
