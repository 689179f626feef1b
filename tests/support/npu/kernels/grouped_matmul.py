"""Grouped products, in the forms that take a tensor `group_list` and return one tensor."""

import torch

from tests.support.npu.kernels import mxfp8
from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_grouped_matmul(x, weight, group_list, split_item, group_type, group_list_type, **rest):
    """Type 0: [M, K] by G of [K, N] -> [M, N]. Type 2: [K, M] by [M, N] -> [G, K, N]."""
    require(split_item in (2, 3) and len(x) == 1, "one input and one output")
    require(group_type in (0, 2), "group_type must be 0 or 2")
    (x,) = x
    if rest["scale"]:
        sizes = _sizes(group_list, group_list_type, x.shape[0 if group_type == 0 else 1])
        return [mxfp8.grouped_matmul(x, weight, sizes, group_type, **rest)]
    require(not any(rest.values()), "bias, other quantisation and activations are not modelled")
    _require_operands(x, *weight)
    require(x.dim() == 2, "x must have 2 dimensions")
    sizes = _sizes(group_list, group_list_type, x.shape[0 if group_type == 0 else 1])
    if group_type == 2:
        require(len(weight) == 1 and weight[0].is_contiguous(), "one weight, not transposed")
        require(x.t().is_contiguous(), "x must be transposed")
        out = _contract(x, weight[0], sizes)
        out[torch.tensor(sizes) == 0] = torch.nan  # Undocumented, so nothing may rely on it.
        return [out.to(x.dtype)]
    require(x.is_contiguous(), "x must not be transposed")
    if len(weight) == 1:
        require(weight[0].dim() == 3, "a single weight must have 3 dimensions")
        weight = weight[0]
    else:
        require(len(weight) <= 128, "at most 128 weights")
        require(all(each.dim() == 2 for each in weight), "listed weights must have 2 dimensions")
        require(len({each.stride() for each in weight}) == 1, "transpose all weights or none")
    require(len(weight) == len(sizes), "one weight for each group")
    products = [a.float() @ b.float() for a, b in zip(x.split(sizes), weight, strict=True)]
    return [torch.cat(products).to(x.dtype)]


@kernel
def npu_grouped_matmul_add_(
    input, x, weight, group_list, transpose_x, transpose_weight, group_type, group_list_type
):
    """input [G, K, N] += each group of x [M, K], transposed, by its rows of weight [M, N]."""
    _require_operands(x, weight)
    require(x.dtype != torch.float32, "operands must be float16 or bfloat16")
    require(input.dtype == torch.float32 and input.is_contiguous(), "input must be dense float32")
    require((transpose_x, transpose_weight, group_type) == (True, False, 2), "keep the defaults")
    sizes = _sizes(group_list, 0, len(x))  # A2 and A3 ignore group_list_type.
    require(input.shape == (len(sizes), x.shape[1], weight.shape[1]), "input must be [G, K, N]")
    return input.add_(_contract(x.t(), weight, sizes))


def _contract(left, right, sizes):
    pairs = zip(left.float().split(sizes, 1), right.float().split(sizes), strict=True)
    return torch.stack([a @ b for a, b in pairs])


def _require_operands(*tensors):
    require_floats(*tensors)
    require(len({tensor.dtype for tensor in tensors}) == 1, "operands must have one dtype")
    for tensor in tensors:
        require(tensor.numel() > 0, "operands must not be empty")
        inner = tensor.shape[-1 if tensor.is_contiguous() else -2]
        require(inner < 65536, "the inner dimension must be below 65536")


def _sizes(group_list, kind, rows):
    require(group_list.dtype == torch.int64 and group_list.dim() == 1, "group_list must be int64")
    require(len(group_list) <= 1024, "at most 1024 groups")
    require(kind == 0 or (kind == 1 and len(group_list) > 1), "counts need more than one group")
    sizes = group_list if kind else group_list.diff(prepend=group_list.new_zeros(1))
    require(sizes.min() >= 0 and sizes.sum() == rows, "the groups must cover the rows")
    return sizes.tolist()
