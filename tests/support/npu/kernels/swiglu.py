"""y = a * sigmoid(a) * b, where a and b are the two halves of the input."""

import torch

from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_swiglu(input, dim):
    """input [..., 2H] -> [..., H]."""
    a, b = _halves(input, dim)
    return (a * a.sigmoid() * b).to(input.dtype)


@kernel
def npu_swiglu_backward(grad_output, input, dim):
    """grad_output [..., H], input [..., 2H] -> [..., 2H]."""
    a, b = _halves(input, dim)
    require(
        (grad_output.shape, grad_output.dtype) == (a.shape, input.dtype),
        "grad_output must be like the output",
    )
    gate = a.sigmoid()
    da = grad_output * b * gate * (1 + a * (1 - gate))
    db = grad_output * a * gate
    return torch.cat([da, db], dim).to(input.dtype)


def _halves(input, dim):
    require_floats(input)
    require(1 <= input.dim() <= 8, "input must have 1 to 8 dimensions")
    require(input.numel() > 0, "input must not be empty")
    require(input.is_contiguous(), "input must be contiguous")
    require(input.size(dim) % 2 == 0, "the width must be even")
    return input.float().chunk(2, dim)
