"""y = x * r1 + rotate(x) * r2, where r1 holds cosines and r2 sines."""

import torch

from tests.support.npu.kernels.registry import kernel, require, require_floats

# For each mode and layout of x, the shapes that r1 and r2 may have.
_TABLE_SHAPES = {
    "half": {
        "BNSD": ("11SD", "B1SD", "BNSD"),
        "BSND": ("1S1D", "BS1D", "BSND"),
        "SBND": ("S11D", "SB1D", "SBND"),
        "TND": ("T1D", "TND"),
    },
    "interleave": {"BNSD": ("11SD",), "BSND": ("1S1D",), "SBND": ("S11D",), "TND": ("T1D",)},
}


@kernel
def npu_rotary_mul(input, r1, r2, rotary_mode, rotate):
    """input [S, B, N, D], r1 and r2 [S, 1, 1, D] -> [S, B, N, D]; or another layout above."""
    if rotate is not None:
        raise NotImplementedError("the CPU kernel does not model `rotate`")
    x, cos, sin = _operands(input, r1, r2, rotary_mode)
    return (x * cos + _rotate(x, rotary_mode) * sin).to(input.dtype).contiguous()


@kernel
def npu_rotary_mul_backward(grad, input, r1, r2, rotary_mode):
    """-> dx, dr1, dr2, all in the input's dtype."""
    x, cos, sin = _operands(input, r1, r2, rotary_mode)
    require(grad.shape == input.shape, "grad must have the input's shape")
    dy = grad.to(input.dtype).float()
    # A quarter turn's transpose is its negative.
    dx = dy * cos - _rotate(dy * sin, rotary_mode)
    d_cos = (dy * x).sum_to_size(cos.shape)
    d_sin = (dy * _rotate(x, rotary_mode)).sum_to_size(sin.shape)
    return tuple(each.to(input.dtype).contiguous() for each in (dx, d_cos, d_sin))


def _rotate(x, mode):
    if mode == "half":
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def _operands(input, r1, r2, mode):
    require_floats(input, r1, r2)
    require(mode in _TABLE_SHAPES, "rotary_mode must be half or interleave")
    require(input.dim() in (3, 4), "input must have 3 or 4 dimensions")
    require(input.numel() > 0, "input must not be empty")
    require(input.size(-1) % 2 == 0 and input.size(-1) < 896, "D must be even and below 896")
    require(r1.shape == r2.shape, "r1 and r2 must have one shape")
    require(max(r1.abs().max(), r2.abs().max()) <= 1, "r1 and r2 must lie in [-1, 1]")

    readings = list(_batch_and_heads(input.shape, r1.shape, mode))
    require(readings, f"{mode} mode does not broadcast {r1.shape} over {input.shape}")
    if mode == "interleave":
        require(any(b * n < 1000 for b, n in readings), "B * N must be below 1000")
    require(any(max(b, n) < 1000 for b, n in readings), "B and N must be below 1000")
    if r1.requires_grad or r2.requires_grad:
        require(any(b * n <= 1024 for b, n in readings), "B * N must be at most 1024 to train r1")

    # torch_npu rounds the tables to the input's dtype before it launches the kernel.
    return (each.to(input.dtype).float() for each in (input, r1, r2))


def _batch_and_heads(input_shape, table_shape, mode):
    """(B, N) under each layout that fits; the call does not say which one it means."""
    for layout, patterns in _TABLE_SHAPES[mode].items():
        if len(layout) == len(input_shape):
            size = {"B": 1, "1": 1} | dict(zip(layout, input_shape, strict=True))
            if any(table_shape == tuple(size[axis] for axis in each) for each in patterns):
                yield size["B"], size["N"]
