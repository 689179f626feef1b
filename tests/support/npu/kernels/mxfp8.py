"""The Ascend 950's MX operators, from torch_npu's pages and those of the CANN operators it calls.

Scales are bytes, 127 + the exponent. Two blocks along the quantised axis make a pair, which is the
last dimension. Dtypes arrive as numbers.
"""

import math

import torch
import torch.nn.functional as F

from tests.support.npu.kernels.registry import kernel, require

FP8 = {23: torch.float8_e5m2, 24: torch.float8_e4m3fn}
EMAX = {torch.float8_e5m2: 15, torch.float8_e4m3fn: 8}
OUTPUTS = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}


@kernel
def npu_dynamic_mx_quant(input, axis, dst_type, block_size, round_mode, **rest):
    _require_plain(input, dst_type, block_size, round_mode, rest)
    return _quantize(input, axis % input.dim(), FP8[dst_type])


@kernel
def npu_grouped_dynamic_mx_quant(x, group_index, dst_type, blocksize, round_mode, **rest):
    """x [M, N] -> values, and scales [M // 64 + G, N, 2]. Blocks start anew in each group."""
    _require_plain(x, dst_type, blocksize, round_mode, rest)
    require(x.dim() == 2 and group_index.dtype == torch.int32, "2-D input, and int32 ends")
    sizes = group_index.diff(prepend=group_index.new_zeros(1)).tolist()
    require(min(sizes) >= 0 and sum(sizes) == len(x), "the ends must rise to the number of rows")
    values = torch.empty_like(x, dtype=FP8[dst_type])
    scales = torch.full((len(x) // 64 + len(sizes), x.shape[1], 2), 255, dtype=torch.uint8)
    for rows, pairs in _places(sizes):
        values[rows], scales[pairs] = _quantize(x[rows], 0, FP8[dst_type])
    return values, scales


@kernel
def npu_quant_matmul(x1, x2, scale, pertoken_scale, output_dtype, group_sizes, **rest):
    """x1 [M, K] with scales [M, K / 64, 2], by x2 [K, N] with scales [K / 64, N, 2]."""
    _require_e8m0(rest, "scale_dtype", "pertoken_scale_dtype")
    require(group_sizes == [1, 1, 32], "MX has group_sizes [1, 1, 32]")
    _require_layouts((x1, pertoken_scale), (x2, scale))
    return _product(x1, pertoken_scale, x2, scale).to(OUTPUTS[output_dtype])


@kernel
def npu_add_quant_matmul_(input, x1, x2, x2_scale, x1_scale, group_sizes, **rest):
    _require_e8m0(rest, "x1_scale_dtype", "x2_scale_dtype")
    require(group_sizes == [1, 1, 32], "MX has group_sizes [1, 1, 32]")
    require(input.dtype == torch.float32 and input.dim() == 2, "the total must be 2-D float32")
    require(x1.t().is_contiguous() and x2.is_contiguous(), "x1 must be transposed, and x2 not")
    _require_layouts((x1, x1_scale), (x2, x2_scale))
    return input.add_(_product(x1, x1_scale, x2, x2_scale))


def grouped_matmul(x, weight, sizes, group_type, scale, per_token_scale, output_dtype, **rest):
    """`npu_grouped_matmul`'s MX forms."""
    _require_e8m0(rest, "scale_dtype", "per_token_scale_dtype")
    require(len(weight) == len(scale) == len(per_token_scale) == 1, "ND weights must be stacked")
    (weight,), (scale,), (x_scale,) = weight, scale, per_token_scale
    _require_layouts((x, x_scale), (weight, scale))
    if group_type == 0:
        require(x.is_contiguous(), "x must not be transposed")
        pieces = zip(x.split(sizes), x_scale.split(sizes), weight, scale, strict=True)
        return torch.cat([_product(*each) for each in pieces]).to(OUTPUTS[output_dtype])
    require(x.t().is_contiguous() and weight.is_contiguous(), "x must be transposed, weight not")
    require(len(scale) == x_scale.shape[1] == len(weight) // 64 + len(sizes), "K // 64 + G pairs")
    out = torch.full((len(sizes), len(x), weight.shape[1]), torch.nan)  # An idle group's is unsaid.
    active = [group for group, size in enumerate(sizes) if size]
    for group, (rows, pairs) in zip(active, _places(sizes), strict=True):
        out[group] = _product(x[:, rows], x_scale[:, pairs], weight[rows], scale[pairs])
    return out.to(OUTPUTS[output_dtype])


def _places(sizes):
    """The rows of each group that has any, and its pairs. Only these operators know the latter."""
    for group, size in enumerate(sizes):
        start = sum(sizes[:group])
        first = start // 64 + group
        if size:
            yield slice(start, start + size), slice(first, first + math.ceil(size / 64))


def _quantize(x, axis, dtype):
    length, limit = x.shape[axis], torch.finfo(dtype).max
    blocks = F.pad(x.double().movedim(axis, -1), (0, -length % 64)).unflatten(-1, (-1, 2, 32))
    exponents = (blocks.abs().amax(-1).log2().floor() - EMAX[dtype]).clamp(-127, 128)
    values = (blocks / 2 ** exponents[..., None]).clamp(-limit, limit).flatten(-3)[..., :length]
    scales = (exponents + 127).nan_to_num(255).to(torch.uint8).movedim(-2, axis)
    return values.movedim(-1, axis).contiguous().to(dtype), scales.contiguous()


def _product(left, left_scales, right, right_scales):
    return _restored(left, left_scales) @ _restored(right.t(), right_scales.transpose(0, 1)).t()


def _restored(values, scales):
    rows, length = values.shape
    require(values.dtype in EMAX and scales.dtype == torch.uint8, "FP8 values, and 8-bit scales")
    require(scales.shape == (rows, math.ceil(length / 64), 2), "a pair of scales for each 64")
    factors = scales.contiguous().view(torch.float8_e8m0fnu).float().flatten(1)
    return values.float() * factors.repeat_interleave(32, 1)[:, :length]


def _require_plain(x, dst_type, block_size, round_mode, rest):
    require(torch.npu.get_device_name().startswith("Ascend950"), "MX needs an Ascend 950")
    require(x.dtype in (torch.float16, torch.bfloat16) and x.numel(), "fp16 or bf16, not empty")
    require(dst_type in FP8 and round_mode == "rint", "FP8 is rounded by rint")
    require(block_size == 32 and not any(rest.values()), "other scales are not modelled")


def _require_e8m0(rest, *names):
    import torch_npu

    require(all(rest.pop(name) == torch_npu.float8_e8m0fnu for name in names), "E8M0 scales")
    require(not any(rest.values()), "bias, offsets and other dtypes are not modelled")


def _require_layouts(*operands):
    for values, scales in operands:
        is_plain = values.is_contiguous() and scales.is_contiguous()
        is_transposed = values.mT.is_contiguous() and scales.transpose(-3, -2).is_contiguous()
        require(is_plain or is_transposed, "values and scales must be transposed alike")
