"""MXFP8: each block of 32 values along a product's summed axis shares a power of two.

An Ascend 950 multiplies FP8 values. Elsewhere the operands are rounded to what those values stand
for, which their own dtype holds exactly, and the product is an ordinary one.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.dispatch import use_kernel
from mindspeed_adapter.platforms import npu

BLOCK = 32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E8M0 = 293  # torch_npu's number for the scales' dtype. Its tensors hold them as bytes.
GROUP_SIZES = [1, 1, BLOCK]

_reused: list[dict] = []


class Recipe(NamedTuple):
    """Inputs and weights are E4M3, and outputs' gradients `gradient`."""

    gradient: torch.dtype = E4M3
    wgrad: bool = True  # Whether the weight's gradient has quantised operands too.
    reuses: bool = False


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """x: [..., K]. Returns values [..., blocks, 32] and scales [..., blocks, 1], in fp32.

    It is torchao's `to_mx` in FLOOR mode, with no FP8 dtype, which an A2 or A3 lacks.
    """
    info = torch.finfo(dtype)
    emax = math.floor(math.log2(info.max))
    blocks = F.pad(x.float(), (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = (_floor_power(largest) * 2.0**-emax).clamp_(2.0**-127, 2.0 ** (128 - emax))
    is_nan = largest.isnan()
    divisors = scales.clamp(min=2.0**-126).masked_fill_(is_nan, math.inf)
    values = (blocks / divisors).clamp_(-info.max, info.max)
    steps = _floor_power(values).clamp_(min=info.smallest_normal).mul_(info.eps)
    return values.div_(steps).round_().mul_(steps), scales.masked_fill_(is_nan, math.nan)


def _floor_power(x: Tensor) -> Tensor:
    """The largest power of two that is at most |x|: its exponent's bits alone."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def rounded(x: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """What `x` stands for once it is quantised along `axis`, in its own dtype."""
    values, scales = quantize(x.movedim(axis, -1), dtype)
    whole = values.mul_(scales).flatten(-2)[..., : x.shape[axis]]
    return whole.movedim(-1, axis).to(x.dtype).contiguous()


def has_kernel(x: Tensor) -> bool:
    limits = {
        "an Ascend 950": x.device.type == "npu" and npu.chip() == "A5",
        "fp16 or bf16": x.element_size() == 2,
    }
    return use_kernel("MXFP8", x, limits)


@dataclass(frozen=True)
class Matrix:
    """Quantised `values`, [..., rows, columns]. `x @ matrix` quantises `x` to `partner`.

    The kernels' `scales` are in pairs: [..., rows, columns / 64, 2] or [..., rows / 64, columns,
    2]. Without them, the values are only `rounded`.
    """

    values: Tensor
    scales: Any = None
    partner: torch.dtype = E4M3

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def t(self) -> "Matrix":
        scales = None if self.scales is None else self.scales.transpose(-3, -2)
        return replace(self, values=self.values.mT, scales=scales)

    def __rmatmul__(self, x: Tensor) -> Tensor:
        """x: [..., K]. Returns [..., N]."""
        shape = (*x.shape[:-1], self.shape[1])
        if not x.numel():
            return x.new_empty(shape)
        left = quantized(x.reshape(-1, x.shape[-1]), -1, self.partner, self.scales is not None)
        # Not a view to autograd, so that a function's caller may change its result in place.
        return torch.ops.aten._unsafe_view(multiply(left, self, x.dtype), shape)


def quantized(x: Tensor, axis: int, dtype: torch.dtype, by_kernel: bool) -> Matrix:
    if not by_kernel:
        return Matrix(rounded(x, axis, dtype))
    return Matrix(*torch.ops.npu.npu_dynamic_mx_quant(x.contiguous(), axis=axis, dst_type=dtype))


def multiply(left: Matrix, right: Matrix, dtype: torch.dtype) -> Tensor:
    """[M, K] by [K, N], both in blocks along K."""
    if left.scales is None:
        return left.values @ right.values
    return torch.ops.npu.npu_quant_matmul(
        left.values,
        right.values,
        right.scales,
        pertoken_scale=left.scales,
        output_dtype=dtype,
        scale_dtype=E8M0,
        pertoken_scale_dtype=E8M0,
        group_sizes=GROUP_SIZES,
    )


def accumulate(total: Tensor, left: Matrix, right: Matrix) -> None:
    """total [M, N] += the kernels' [M, K] by [K, N]."""
    if total.dtype != torch.float32:
        total.add_(multiply(left, right, total.dtype))
        return
    torch.ops.npu.npu_add_quant_matmul_(
        total,
        left.values,
        right.values,
        right.scales,
        x1_scale=left.scales,
        x1_scale_dtype=E8M0,
        x2_scale_dtype=E8M0,
        group_sizes=GROUP_SIZES,
    )


def along_tokens(grad: Tensor, x: Tensor, recipe: Recipe) -> tuple[Matrix, Matrix]:
    """The operands of a weight's gradient, [N, M] and [M, K]. grad: [M, N]. x: [M, K]."""
    by_kernel = has_kernel(x)
    return quantized(grad, 0, recipe.gradient, by_kernel).t(), quantized(x, 0, E4M3, by_kernel)


def matrix(weight: Tensor | tuple[Tensor, ...], recipe: Recipe | None, is_forward: bool) -> Any:
    """What the input is multiplied by, [K, N], or else the output's gradient, [N, K].

    weight: [N, K], or G of them to be stacked. Each direction starts from the unquantised weight.
    """
    weights = weight if isinstance(weight, tuple) else (weight,)
    if recipe is None:
        return weights[0].t() if is_forward else weight
    kept, key = _reused[-1] if recipe.reuses and _reused else {}, (is_forward, *map(id, weights))
    if key not in kept:
        whole = torch.stack(weight) if isinstance(weight, tuple) else weight
        made = quantized(whole, -1 if is_forward else -2, E4M3, has_kernel(whole))
        # The weights are kept too, so that no other tensor takes their id.
        kept[key] = made.t() if is_forward else replace(made, partner=recipe.gradient), weights
    return kept[key][0]


@contextmanager
def reusing() -> Iterator[None]:
    """No weight changes in the block, so a recipe that `reuses` quantises it once a direction."""
    _reused.append({})
    try:
        yield
    finally:
        _reused.pop()
