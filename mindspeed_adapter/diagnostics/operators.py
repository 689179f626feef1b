"""The dense operators, each beside its plain formula."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.diagnostics import formulas
from mindspeed_adapter.diagnostics.case import Case
from mindspeed_adapter.diagnostics.context import packed_cases
from mindspeed_adapter.ops.adamw import adamw_
from mindspeed_adapter.ops.attention import attention
from mindspeed_adapter.ops.geglu import geglu
from mindspeed_adapter.ops.linear import add_product
from mindspeed_adapter.ops.rms_norm import add_rms_norm, rms_norm
from mindspeed_adapter.ops.rope import rope
from mindspeed_adapter.ops.swiglu import swiglu
from mindspeed_adapter.parallel.vocab_loss import cross_entropy, linear_cross_entropy


def cases(length: int) -> Iterator[Case]:
    """Two samples of `length` tokens, with 8 query heads on 2 KV heads."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    hidden = random(length, 2, 512)
    yield Case("rms_norm", rms_norm, formulas.rms_norm, [hidden, random(512)], {"eps": 1e-5})
    yield Case("swiglu", swiglu, formulas.swiglu, [random(length, 2, 2048)])

    for kind in ("none", "tanh"):
        inputs, kinds = [random(length, 2, 2048)], {"approximate": kind}
        yield Case(f"geglu, approximate {kind}", geglu, formulas.geglu, inputs, kinds)
    inputs = [hidden, random(length, 2, 512), random(512)]
    yield Case("add_rms_norm", _sum_and_norm, _plain_sum_and_norm, inputs)
    # Wider than one call of the grouped kernel takes.
    operands = {"total": random(65600, 16), "grad": random(32, 65600), "x": random(32, 16)}
    for kernel in ("grouped", "addmm"):
        summed = partial(_accumulated, kernel=kernel)
        yield Case(f"weight gradient, {kernel}", summed, _plain_sum, [], operands, is_timed=False)

    qkv = [random(length, 2, heads, 64) for heads in (8, 2, 2)]
    half = 3 * random(length, 1, 1, 32)
    for name, freqs, interleaved in (
        ("rope", half.repeat(1, 1, 1, 2), False),
        ("rope, interleaved", half.repeat_interleave(2, -1), True),
        ("rope, half the channels", half[..., :16].repeat(1, 1, 1, 2), False),
    ):
        tables = {"cos": freqs.cos(), "sin": freqs.sin(), "interleaved": interleaved}
        yield Case(name, rope, formulas.rope, qkv[:1], tables)

    padding = torch.arange(length) >= torch.tensor([length, 2 * length // 3]).view(2, 1, 1, 1)
    masks: dict[str, dict[str, Any]] = {
        "causal": {},
        "window": {"window": length // 4},
        "causal, padded": {"mask": padding},
        "padded": {"mask": padding, "causal": False},
        "any mask": {"mask": random(2, 1, length, length) > 0.5},
    }
    for name, options in masks.items():
        options = options | {"scale": 0.125}
        yield Case(f"attention, {name}", attention, formulas.attention, qkv, options)
    yield from packed_cases(qkv)
    # By default, past the 2048 of the NPU kernel's compressed mask.
    long = [random(min(7 * length, 2100), 1, heads, 64) for heads in (2, 1, 1)]
    yield Case("attention, long", attention, formulas.attention, long, {"scale": 0.125})
    yield Case(
        "attention, dropout",
        _dropout_identities,
        _ones,
        qkv,
        dtypes=(torch.float32,),
        is_timed=False,
    )

    labels = {"labels": torch.randint(2000, (length, 2), generator=generator)}
    logits, weight = 3 * random(length, 2, 2000), random(2000, 512) / 16
    yield Case("cross_entropy", cross_entropy, formulas.cross_entropy, [logits], labels)
    chunked = (linear_cross_entropy, formulas.linear_cross_entropy)
    yield Case("cross_entropy, chunked", *chunked, [hidden, weight], labels | {"chunk": 192})

    state = {"state": torch.stack([random(length, 2048) for _ in range(4)])}
    steps = (partial(_adamw_step, adamw_), partial(_adamw_step, formulas.adamw_))
    yield Case("adamw", *steps, [], state, dtypes=(torch.float32,))


def _sum_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return torch.cat(add_rms_norm(x, residual, weight, 1e-5), -1)


def _plain_sum_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return torch.cat((x + residual, formulas.rms_norm(x + residual, weight, 1e-5)), -1)


def _accumulated(total: Tensor, grad: Tensor, x: Tensor, kernel: str) -> Tensor:
    add_product(total := total.to(torch.float32, copy=True), kernel, grad, x)
    return total


def _plain_sum(total: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    return total + grad.t() @ x


def _adamw_step(update: Callable, state: Tensor) -> Tensor:
    param, grad, mean, square = state = state.clone()
    settings = {"step": 3, "lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.3}
    update([param], [grad], [mean], [square.abs_()], **settings)
    return state


def _dropout_identities(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """No formula can know the mask, so this returns two numbers that must be 1.

    The output is linear in V, so <out, g> = <dV, V> only if backward used forward's mask. And
    something must have been dropped, with the rest scaled to keep the mean.
    """
    value = value.detach().abs().requires_grad_()
    out = attention(query.detach(), key.detach(), value, scale=0.125, dropout=0.25)
    whole = attention(query, key, value, scale=0.125).detach()
    (grad,) = torch.autograd.grad(out, value, out.detach())
    is_fair = ((out.mean() / whole.mean() - 1).abs() < 0.05) & ((out - whole).abs().max() > 0.1)
    return torch.stack(((grad * value).sum() / out.square().sum(), is_fair.float())).detach()


def _ones(*inputs: Tensor) -> Tensor:
    return inputs[0].new_ones(2)
