"""Linear layers and embeddings whose weight gradients go straight into the main gradient.

A weight takes part once Megatron's DDP has given it `main_grad` and `accumulation_kernel`. Autograd
gets no gradient for it from here, so what any other operator gives it is still added by DDP.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_adapter import platforms
from mindspeed_adapter.ops import mxfp8
from mindspeed_adapter.ops.deferred import deferrable
from mindspeed_adapter.ops.dispatch import HALF, use_kernel
from mindspeed_adapter.ops.mxfp8 import Recipe
from mindspeed_adapter.platforms import npu

WIDEST = 65535  # Of the grouped kernel's operands.
_streams = WeakIdKeyDictionary()  # Where each main gradient was last added to.


def accumulates(weight: Tensor) -> bool:
    is_plain = weight.requires_grad and not torch.is_autocast_enabled(weight.device.type)
    return is_plain and hasattr(weight, "accumulation_kernel")


def linear(x: Tensor, weight: Tensor, recipe: Recipe | None = None) -> Tensor:
    """x: [..., K]. weight: [N, K]. Returns [..., N]."""
    is_cast = torch.is_autocast_enabled(x.device.type) and recipe is None
    return F.linear(x, weight) if is_cast else _Linear.apply(x, weight, recipe)


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    """ids: [...]. weight: [V, H]. Returns [..., H]. Backward touches only the rows of `ids`."""
    is_exact = accumulates(weight) and vars(weight)["main_grad"].dtype not in HALF
    return _Embedding.apply(ids, weight) if is_exact else F.embedding(ids, weight)


def weight_gradient(weight: Any, grad: Tensor, x: Tensor, recipe: Recipe | None) -> Tensor | None:
    """What to give autograd. grad: [..., N]. x: [..., K]."""
    grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
    if accumulates(weight):
        add_product(weight.main_grad, weight.accumulation_kernel, grad, x, recipe=recipe)
        return None
    if recipe and recipe.wgrad and len(x):
        return mxfp8.multiply(*mxfp8.along_tokens(grad, x, recipe), x.dtype)
    return grad.t() @ x


@deferrable
def add_product(
    total: Tensor,
    kernel: str,
    grad: Tensor,
    x: Tensor,
    ends: Tensor | None = None,
    recipe: Recipe | None = None,
) -> None:
    """total [N, K] += grad [M, N], transposed, times x [M, K]. ends: M, as int64 [1]."""
    if not len(x):
        return
    _note_stream(total)
    if recipe and recipe.wgrad:
        left, right = mxfp8.along_tokens(grad, x, recipe)
        if left.scales is not None:
            return mxfp8.accumulate(total, left, right)
        grad, x = left.values.t(), right.values
    limits = {"inputs narrower than 65536": x.shape[1] <= WIDEST}
    if total.dtype in HALF or (total.device.type == "cuda" and total.dtype != x.dtype):
        total.add_(grad.t() @ x)
    elif x.dtype not in HALF or not use_kernel("gradient accumulation", x, limits):
        total.addmm_(grad.t().to(total.dtype), x.to(total.dtype))
    elif kernel == "addmm" or (kernel == "auto" and npu.chip() == "A5"):
        total.addmm_(grad.t(), x)
    else:
        parts = -(-len(total) // WIDEST)
        ends = _ends(len(x), x.device) if ends is None else ends
        for rows, columns in zip(total.chunk(parts), grad.chunk(parts, 1), strict=True):
            operands = (columns.contiguous(), x.contiguous())
            torch.ops.npu.npu_grouped_matmul_add_(rows[None], *operands, ends)


def _note_stream(total: Tensor) -> None:
    _streams[total] = platforms.current().runtime.current_stream()


def wait_for_accumulation(weight: Any) -> None:
    """Call it before using the main gradient. Autograd orders streams only for its own gradients.

    DDP's hooks run on the stream that built it, which may be one of its own.
    """
    if (stream := _streams.pop(weight.main_grad, None)) is not None:
        own = platforms.current().runtime.current_stream()
        if own != stream:
            own.wait_stream(stream)


@functools.lru_cache(8)
def _ends(rows: int, device: torch.device) -> Tensor:
    return torch.full((1,), rows, dtype=torch.int64, device=device)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: Recipe | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.weight = weight  # A saved tensor may come back without its attributes.
        ctx.recipe = recipe
        return x @ mxfp8.matrix(weight, recipe, True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, _), weight, recipe = ctx.saved_tensors, ctx.weight, ctx.recipe
        grad_x = grad @ mxfp8.matrix(weight, recipe, False) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else weight_gradient(weight, grad, x, recipe), None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        return F.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        (ids,), total = ctx.saved_tensors, ctx.weight.main_grad
        _note_stream(total)
        total.index_add_(0, ids.flatten(), grad.to(total.dtype).reshape(ids.numel(), -1))
        return None, None
