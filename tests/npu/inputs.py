"""Inputs that the tests of the CPU kernels share."""

import torch

SCALE = 0.3


def randn(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def causal(size):
    return torch.ones(size, size, dtype=torch.bool).triu(1)
