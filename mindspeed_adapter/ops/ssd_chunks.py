"""The three matrix stages of the scan. Each keeps only its inputs for backward.

x: [c, b, G, Q, R, P]. Numbers of a token and head: [c, b, G, Q, R, 1], in at least fp32.
B, C: [c, b, G, Q, N]. States: [c, b, G, R, P, N]. Products run in x's dtype.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops import dispatch

# How many entries of Q x Q matrices exist at once. A CPU wants them in its cache, and a device
# wants few calls.
ENTRIES_ON_CPU, ENTRIES_ON_DEVICE = 2**20, 2**27


def decays(log_decay: Tensor) -> Tensor:
    """[..., Q] to [..., Q, Q], whose entry (j, i) is exp(the sum over j < t <= i)."""
    # In base 2, since the CPU's `exp` is twenty times slower where it underflows.
    halvings = log_decay[..., None, :] * math.log2(math.e)
    return (halvings * _is_later(log_decay)).cumsum_(-1).exp2_()


def _is_later(like: Tensor) -> Tensor:
    return like.new_ones(like.shape[-1], like.shape[-1]).triu_(1)


def _scaled(x: Tensor, factor: Tensor) -> Tensor:
    return (x * factor).to(x.dtype)


def _dot(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True, dtype=like.dtype)


class ChunkStates(torch.autograd.Function):
    """The state that each chunk leaves, from a start of zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, B: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, B)
        return (_scaled(x, weight).flatten(-2).mT @ B).unflatten(3, x.shape[-2:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, B = ctx.saved_tensors
        grad = grad.flatten(3, 4)
        grad_B = _scaled(x, weight).flatten(-2) @ grad
        grad_scaled = (B @ grad.mT).view(x.shape)
        grad_weight = _dot(grad_scaled, x, weight)
        return grad_scaled.mul_(weight), grad_weight, grad_B


class FromStates(torch.autograd.Function):
    """`local`, plus what each token reads from the state that entered its chunk."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, states: Tensor, decay: Tensor, C: Tensor) -> Tensor:
        ctx.save_for_backward(states, decay, C)
        read = (C @ states.flatten(3, 4).mT).view(local.shape)
        return read.mul_(decay).add_(local)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        states, decay, C = ctx.saved_tensors
        rows = states.flatten(3, 4)
        grad_decay = _dot((C @ rows.mT).view(grad.shape), grad, decay)
        grad_read = _scaled(grad, decay).flatten(-2)
        return grad, (grad_read.mT @ C).view(states.shape), grad_decay, grad_read @ rows


class WithinChunks(torch.autograd.Function):
    """Each chunk as attention with decays, plus the skip through D [G, 1, R, 1].

    Its Q x Q matrices have the source token j along the rows, and the reading token i along the
    columns. They are made again in backward.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dt: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, D: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, dt, log_decay, B, C, D)
        y = _scaled(x, D)
        for part in _parts(x):
            mixing = _decays(log_decay[part]).mul_(_scores(B[part], C[part])).to(x.dtype)
            y[part].add_(_by_head(mixing.mT @ _by_head(_scaled(x[part], dt[part]))))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, dt, log_decay, B, C, D = ctx.saved_tensors
        grad_x = _scaled(grad, D)
        grad_D = (grad * x).sum((0, 1, 3, 5), dtype=dt.dtype).view_as(D).to(D.dtype)
        found = []
        for part in _parts(x):
            decay, scores = _decays(log_decay[part]), _scores(B[part], C[part])
            inputs, grad_y = _by_head(_scaled(x[part], dt[part])), _by_head(grad[part])
            grad_mixing = (inputs @ grad_y.mT).to(decay.dtype).mul_(decay)
            grad_scores = grad_mixing.sum(3).triu_().to(x.dtype)
            grad_inputs = _by_head(decay.mul_(scores).to(x.dtype) @ grad_y)
            grad_x[part].addcmul_(grad_inputs, dt[part])
            # Token t's decay lies on every path j < t <= i. Summing those alone, and not taking
            # rows from columns, leaves no rounding error where a strong decay has no gradient.
            paths = grad_mixing.mul_(scores).cumsum_(-2).mul_(_is_later(decay)).sum(-1)
            grad_log = paths.roll(1, -1)
            grad_dt = _dot(grad_inputs, x[part], dt)
            found.append(
                (grad_dt, grad_log.mT[..., None], grad_scores @ C[part], grad_scores.mT @ B[part])
            )
        joined = (
            torch.cat(each) if len(each) > 1 else each[0] for each in zip(*found, strict=True)
        )
        return grad_x, *joined, grad_D


def _parts(x: Tensor) -> Iterator[slice]:
    chunks, batch, groups, size, heads, _ = x.shape
    is_cpu = x.device.type == "cpu" != dispatch.KERNEL_DEVICE
    entries = ENTRIES_ON_CPU if is_cpu else ENTRIES_ON_DEVICE
    step = max(1, entries // (batch * groups * heads * size * size))
    return (slice(start, start + step) for start in range(0, chunks, step))


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(3, 4)


def _decays(log_decay: Tensor) -> Tensor:
    return decays(log_decay[..., 0].mT.contiguous())


def _scores(B: Tensor, C: Tensor) -> Tensor:
    """[c, b, G, 1, Q, Q], and 0 where the source comes after the reader."""
    return (B @ C.mT).triu_().unsqueeze(3)
