"""MXFP8's three products, beside their plain formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.diagnostics.case import Case
from mindspeed_adapter.diagnostics.experts import product
from mindspeed_adapter.ops.dispatch import HALF
from mindspeed_adapter.ops.linear import add_product, linear
from mindspeed_adapter.ops.mxfp8 import E4M3, Recipe
from mindspeed_adapter.platforms import npu


def cases(length: int) -> Iterator[Case]:
    """No size is a multiple of 32. fp16's limit is below the error of another rule for scales."""
    if platforms.current().name == "npu" and npu.chip() != "A5":
        return
    generator = torch.Generator().manual_seed(0)
    shapes = ((2 * length + 7, 200), (3, 136, 200), (2 * length + 7, 136))
    x, weights, grad = (torch.randn(shape, generator=generator) / 4 for shape in shapes)
    sizes = {"sizes": [length + 2, 0, length + 5]}
    for name, fused, plain, inputs, options in (
        ("linear", lambda x, w: linear(x, w, Recipe()), PlainLinear.apply, [x, weights[0]], {}),
        ("accumulation", _accumulated, _plain_sum, [], {"x": x, "grad": grad}),
        ("grouped_matmul", partial(product, recipe=Recipe()), _plain_grouped, [x, weights], sizes),
    ):
        yield Case(f"MXFP8 {name}", fused, plain, inputs, options, HALF, is_timed=False)


def plain_round(x: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    """x: [rows, K], on the host. Each 32 of a row share 2 ** (floor(log2(largest)) - emax)."""
    limit, blocks = torch.tensor(torch.finfo(dtype).max), []
    for block in x.double().split(32, 1):
        largest = block.abs().amax(1, keepdim=True).clamp(min=1e-30)
        scale = 2 ** (largest.log2().floor() - limit.log2().floor())
        blocks.append((block / scale).clamp(-limit, limit).to(dtype).double() * scale)
    return torch.cat(blocks, 1).to(x.dtype)


class PlainLinear(torch.autograd.Function):
    """x: [M, K]. weight: [N, K]. Each product quantises its operands along the axis it sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return plain_round(x) @ plain_round(weight).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad_x = plain_round(grad) @ plain_round(weight.T).T
        return grad_x, _plain_sum(x, grad, 0) if len(x) else torch.zeros_like(weight)


def _plain_sum(x: Tensor, grad: Tensor, start: int = 1) -> Tensor:
    return start + plain_round(grad.T) @ plain_round(x.T).T


def _accumulated(x: Tensor, grad: Tensor) -> Tensor:
    total = x.new_ones(grad.shape[1], x.shape[1], dtype=torch.float32)
    add_product(total, "auto", grad, x, recipe=Recipe())
    return total


def _plain_grouped(x: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    return torch.cat(list(map(PlainLinear.apply, x.split(sizes), weights)))
