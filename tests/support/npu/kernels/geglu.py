"""y = gelu(a) * b, where a is the left half of the input only under `activate_left`."""

import torch
import torch.nn.functional as F

from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_geglu(input, dim, approximate, activate_left):
    """input [..., 2H] -> y and gelu(a), both [..., H]."""
    a, b = _halves(input, dim, approximate, activate_left)
    gelu = F.gelu(a, approximate=("none", "tanh")[approximate])
    return (gelu * b).to(input.dtype), gelu.to(input.dtype)


@kernel
def npu_geglu_grad(grad_output, input, gelu, dim, approximate, activate_left):
    a, b = _halves(input, dim, approximate, activate_left)
    da = torch.ops.aten.gelu_backward(grad_output * b, a, approximate=("none", "tanh")[approximate])
    halves = [da, grad_output.float() * gelu]
    return torch.cat(halves if activate_left else halves[::-1], dim).to(input.dtype)


def _halves(input, dim, approximate, activate_left):
    require_floats(input)
    require(input.numel() > 0 and input.size(dim) % 2 == 0, "the width must be even")
    require(approximate in (0, 1), "approximate must be 0 for erf, or 1 for tanh")
    halves = input.float().chunk(2, dim)
    return halves if activate_left else halves[::-1]
