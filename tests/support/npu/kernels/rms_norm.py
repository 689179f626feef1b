"""y = x * rstd * gamma, where rstd = (mean(x^2) + epsilon)^-1/2 over gamma's dimensions."""

import torch

from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_rms_norm(input, gamma, epsilon):
    """input [..., H], gamma [H] -> y [..., H], fp32 rstd [..., 1]."""
    dims = _normalised_dims(input, gamma)
    x = input.float()
    rstd = (x.square().mean(dims, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(input.dtype).contiguous(), rstd


@kernel
def npu_add_rms_norm(x1, x2, gamma, epsilon):
    """-> y, rstd, and x1 + x2."""
    require(x1.shape == x2.shape and x1.dtype == x2.dtype == gamma.dtype, "one shape and dtype")
    return *npu_rms_norm(total := (x1 + x2).contiguous(), gamma, epsilon), total


@kernel
def npu_rms_norm_backward(dy, input, gamma, rstd):
    """-> dx [..., H], and dgamma [H], which is fp32 whatever gamma is."""
    dims = _normalised_dims(input, gamma)
    require((dy.shape, dy.dtype) == (input.shape, input.dtype), "dy must be like the input")
    require(
        rstd.dtype == torch.float32 and rstd.shape == input.shape[: dims[0]] + (1,) * len(dims),
        "rstd must be as the forward returned it",
    )
    normed = input.float() * rstd
    d_normed = dy.float() * gamma
    dx = rstd * (d_normed - normed * (d_normed * normed).mean(dims, keepdim=True))
    return dx.to(input.dtype).contiguous(), (dy * normed).sum_to_size(gamma.shape)


def _normalised_dims(input, gamma):
    require_floats(input, gamma)
    require(2 <= input.dim() <= 8, "input must have 2 to 8 dimensions")
    require(gamma.dtype in (input.dtype, torch.float32), "gamma must be fp32 or the input's dtype")
    require(
        gamma.dim() > 0 and gamma.shape == input.shape[-gamma.dim() :],
        "gamma must have the input's trailing shape",
    )
    return tuple(range(-gamma.dim(), 0))
