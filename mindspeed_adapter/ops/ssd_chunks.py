"""The three matrix stages of the scan. Each keeps only its inputs for backward.

x: [n, Q, R, P]. Numbers of a head and token: [n, R, Q], in at least fp32. B, C: [n, Q, N].
States: [n, R * P, N]. Matmuls run in x's dtype.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# How many entries of Q x Q matrices exist at once. A CPU wants them in its cache, and a device
# wants few calls.
ENTRIES_ON_CPU, ENTRIES_ON_DEVICE = 2**20, 2**27


def constant(make: Callable[[int], Tensor]) -> Callable[[int, torch.dtype, torch.device], Tensor]:
    """A matrix that depends only on a size, made once for each dtype and device."""

    @functools.lru_cache(16)
    def placed(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # It outlives the call, and training may use it next.
            return make(size).to(device, dtype)

    return placed


@constant
def _is_later(size: int) -> Tensor:
    return torch.ones(size, size).triu(1)


def _like_x(numbers: Tensor) -> Tensor:
    return numbers.mT[..., None]


def _scaled(x: Tensor, numbers: Tensor) -> Tensor:
    return (x * _like_x(numbers)).to(x.dtype)


def _dot(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    return (left * right).sum(-1, dtype=like.dtype).mT


class ChunkStates(torch.autograd.Function):
    """The state that each chunk leaves, from a start of zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, B: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, B)
        return _scaled(x, weight).flatten(2).mT.bmm(B)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, B = ctx.saved_tensors
        grad_B = _scaled(x, weight).flatten(2).bmm(grad)
        grad_scaled = B.bmm(grad.mT).view(x.shape)
        grad_weight = _dot(grad_scaled, x, weight)
        return grad_scaled.mul_(_like_x(weight)), grad_weight, grad_B


class FromStates(torch.autograd.Function):
    """`local`, plus what each token reads from the state that entered its chunk."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, states: Tensor, decay: Tensor, C: Tensor) -> Tensor:
        ctx.save_for_backward(states, decay, C)
        read = C.bmm(states.mT).view(local.shape)
        # torch_npu refuses an `out` that is narrower than an operand, and the decay stays fp32.
        out = read if read.dtype == decay.dtype else None
        return torch.addcmul(local, read, _like_x(decay), out=out).to(read.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        states, decay, C = ctx.saved_tensors
        read = C.bmm(states.mT).view(grad.shape)
        grad_decay = read.mul_(grad).sum(-1, dtype=decay.dtype).mT
        grad_read = torch.mul(grad, _like_x(decay), out=read).flatten(2)
        return grad, grad_read.mT.bmm(C), grad_decay, grad_read.bmm(states)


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
        y, scores = _skipped(x, D), _scores(B, C)
        for part in _parts(x):
            mixing = _decays(log_decay[part]).mul_(scores[part]).to(x.dtype).flatten(0, 1)
            inputs = _by_head(_scaled(x[part], dt[part]))
            y[part].add_(_by_token(mixing.mT.bmm(inputs), x))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, dt, log_decay, B, C, D = ctx.saved_tensors
        grad_x, scores, found = _skipped(grad, D), _scores(B, C), []
        is_later = _is_later(x.shape[1], dt.dtype, x.device)
        for part in _parts(x):
            decay, grad_y = _decays(log_decay[part]), _by_head(grad[part])
            grad_mixing = _by_head(_scaled(x[part], dt[part])).bmm(grad_y.mT).view_as(decay)
            grad_mixing = grad_mixing.to(decay.dtype).mul_(decay)
            grad_scores = grad_mixing.sum(1)
            mixing = decay.mul_(scores[part]).to(x.dtype).flatten(0, 1)
            grad_inputs = _by_token(mixing.bmm(grad_y), x)
            grad_x[part].addcmul_(grad_inputs, _like_x(dt[part]))
            # Token t's decay lies on every path j < t <= i. Summing those alone, and not taking
            # rows from columns, leaves no rounding error where a strong decay has no gradient.
            paths = grad_mixing.mul_(scores[part]).cumsum_(-2).mul_(is_later).sum(-1)
            skips = (grad[part] * x[part]).sum((1, 3), dtype=dt.dtype)
            found.append((_dot(grad_inputs, x[part], dt), paths, grad_scores, skips))
        grad_dt, paths, grad_scores, skips = (
            torch.cat(each) if len(each) > 1 else each[0] for each in zip(*found, strict=True)
        )
        grad_scores = grad_scores.triu_().to(x.dtype)
        grad_D = skips.view(-1, *D.shape).sum(0).to(D.dtype)
        return grad_x, grad_dt, paths.roll(1, -1), grad_scores.bmm(C), grad_scores.mT.bmm(B), grad_D


def _parts(x: Tensor) -> Iterator[slice]:
    count, size, heads, _ = x.shape
    step = max(1, (ENTRIES_ON_CPU if x.is_cpu else ENTRIES_ON_DEVICE) // (heads * size * size))
    return (slice(start, start + step) for start in range(0, count, step))


def _skipped(x: Tensor, D: Tensor) -> Tensor:
    return (x.unflatten(0, (-1, len(D))) * D).to(x.dtype).flatten(0, 1)


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(0, (-1, like.shape[2])).transpose(1, 2)


def _decays(log_decay: Tensor) -> Tensor:
    """[n, R, Q, Q], whose entry (j, i) is exp(the sum over j < t <= i)."""
    is_later = _is_later(log_decay.shape[-1], log_decay.dtype, log_decay.device)
    # In base 2, since the CPU's `exp` is twenty times slower where it underflows.
    return (log_decay[..., None, :] * math.log2(math.e) * is_later).cumsum_(-1).exp2_()


def _scores(B: Tensor, C: Tensor) -> Tensor:
    """[n, 1, Q, Q], and 0 where the source comes after the reader."""
    return B.bmm(C.mT).triu_().unsqueeze(1)
