"""MXFP8's products in float64, from the plain rounding that `selftest` has."""

import torch

from mindspeed_adapter.diagnostics.mxfp8 import plain_round
from mindspeed_adapter.ops.mxfp8 import E4M3


def restored(x, dtype=E4M3):
    return plain_round(x.double(), dtype) if x.numel() else x.double()


def products(x, weight, grad, recipe):
    """x: [M, K]. weight: [N, K]. grad: [M, N]. Returns the output, and the two gradients."""
    x, weight, grad = (each.detach().cpu() for each in (x, weight, grad))
    plain = grad.double().T @ x.double()
    if recipe is None:
        return x.double() @ weight.double().T, grad.double() @ weight.double(), plain
    return (
        restored(x) @ restored(weight).T,
        restored(grad, recipe.gradient) @ restored(weight.T).T,
        restored(grad.T, recipe.gradient) @ restored(x.T).T if recipe.wgrad else plain,
    )


def assert_rounded_once(found, wanted, dtype, what=""):
    """The sums are fp32's, and the result is rounded to `dtype`. FP8 moves it by a few percent."""
    atol = 2e-6 * wanted.abs().max().item() if wanted.numel() else 0
    found, rtol = found.detach().cpu().double().view_as(wanted), torch.finfo(dtype).eps / 2
    atol += torch.finfo(dtype).smallest_normal * rtol
    torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol, msg=lambda x: f"{what}: {x}")
