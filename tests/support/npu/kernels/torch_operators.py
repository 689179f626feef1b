"""Operators that torch_npu puts in place of torch's own, and their derivatives."""

import torch

from tests.support.npu.kernels.registry import kernel

aten = torch.ops.aten


@kernel
def _npu_dtype_cast(input, dtype):
    return input.to(dtype, copy=True)


@kernel
def _npu_dtype_cast_backward(grad, dtype):
    return grad.to(dtype, copy=True)


@kernel
def matmul_backward(grad, input, other, mask):
    left = input if input.dim() > 1 else input[None]
    right = other if other.dim() > 1 else other[:, None]
    grad = grad if other.dim() > 1 else grad.unsqueeze(-1)
    grad = grad if input.dim() > 1 else grad.unsqueeze(-2)
    d_left = (grad @ right.mT).sum_to_size(left.shape).view_as(input) if mask[0] else None
    if right.dim() == 2:  # One product, as on the device: a sum of several would round.
        left, grad = left.flatten(0, -2), grad.flatten(0, -2)
    d_right = (left.mT @ grad).sum_to_size(right.shape).view_as(other) if mask[1] else None
    return d_left, d_right


@kernel
def npu_gather_backward(grad, self_size, dim, index, sparse_grad):
    return grad.new_zeros(self_size).scatter_add_(dim, index, grad)


@kernel
def repeat_interleave_backward_int(grad, input, repeats, dim):
    dim = 0 if dim is None else dim % input.dim()
    return grad.unflatten(dim, (-1, repeats)).sum(dim + 1).view_as(input)


@kernel
def repeat_interleave_backward_tensor(grad, input, repeats, dim):
    sources = torch.arange(input.shape[dim]).repeat_interleave(repeats)
    return torch.zeros_like(input).index_add_(dim, sources, grad)


@kernel
def _npu_dropout(input, p):
    """The mask has a bit for each entry, in blocks of 128."""
    mask = (torch.rand((input.numel() + 127) // 128 * 16, 8) >= p).mul(_bits()).sum(1).byte()
    return npu_dropout_backward(input, mask, p), mask


@kernel
def npu_dropout_backward(grad_output, mask, p):
    is_kept = (mask[:, None] & _bits()).flatten()[: grad_output.numel()] > 0
    return grad_output * is_kept.view(grad_output.shape) / (1 - p)


def _bits():
    return 1 << torch.arange(8)


@kernel
def npu_format_cast(input, **options):
    """Only the layout in memory changes, and the adapter uses the ordinary one alone."""
    return input.clone()


def _layer_norm(input, shape, weight, bias, eps):
    out, *statistics = aten.native_layer_norm(input.float(), shape, *_fp32(weight, bias), eps)
    return out.to(input.dtype), *statistics


def _layer_norm_backward(grad, input, shape, mean, rstd, weight, bias, mask):
    tensors = (*_fp32(grad, input), shape, mean, rstd, *_fp32(weight, bias))
    d_input, *d_parameters = aten.native_layer_norm_backward(*tensors, mask)
    return d_input.to(input.dtype), *d_parameters


def _addmm_(total, left, right, **scalars):
    """The device takes half-precision operands for an fp32 total."""
    return total.addmm_(left.to(total.dtype), right.to(total.dtype), **scalars)


def _fp32(*tensors):
    return [None if x is None else x.float() for x in tensors]


# torch's operators whose results on the device are not the CPU's: fp32 statistics, and bit masks.
DIFFERENT = {
    aten.addmm_.default: _addmm_,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten.native_dropout.default: lambda input, p, train: _npu_dropout(input, p),
    aten.native_dropout_backward.default: lambda grad, mask, scale: npu_dropout_backward(
        grad, mask, 1 - 1 / scale
    ),
}
