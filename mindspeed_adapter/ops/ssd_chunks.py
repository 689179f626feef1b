"""The three matrix stages of the scan. Each keeps only its inputs for backward.

x: [n, R, P, Q], so that no matmul needs a copy of it. Numbers of a head and token: [n, R, 1, Q], in
x's dtype. B, C: [n, Q, N]. States: [n, R * P, N].
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import add_batched_product, batched_product
from mindspeed_adapter.platforms.devices import upload

# How many entries of Q x Q matrices exist at once. A CPU wants them in its cache, and a device
# wants few calls.
ENTRIES_ON_CPU, ENTRIES_ON_DEVICE = 2**20, 2**28


def constant(make: Callable[[int], Tensor]) -> Callable[[int, torch.dtype, torch.device], Tensor]:
    """A matrix that depends only on a size, made once for each dtype and device."""

    @functools.lru_cache(16)
    def placed(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        with torch.inference_mode(False):  # It outlives the call, and training may use it next.
            return upload(make(size).to(dtype), device)

    return placed


@constant
def _triangles(size: int) -> Tensor:
    """[2, Q, Q]: whether a column comes after a row, and whether it does not come before it."""
    return torch.stack([torch.ones(size, size).triu(diagonal) for diagonal in (1, 0)])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    """Over a head's channels."""
    return (left * right).sum(2, keepdim=True)


class ChunkStates(torch.autograd.Function):
    """The state that each chunk leaves, from a start of zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, B: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, B)
        return (x * weight).flatten(1, 2).bmm(B)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, B = ctx.saved_tensors
        grad_B = (x * weight).flatten(1, 2).mT.bmm(grad)
        grad_scaled = grad.bmm(B.mT).view(x.shape)
        grad_weight = _dot(grad_scaled, x)
        return grad_scaled.mul_(weight), grad_weight, grad_B


class FromStates(torch.autograd.Function):
    """`local`, plus what each token reads from the state that entered its chunk."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, states: Tensor, decay: Tensor, C: Tensor) -> Tensor:
        ctx.save_for_backward(states, decay, C)
        read = states.bmm(C.mT).view(local.shape)
        return torch.addcmul(local, read, decay, out=read)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        states, decay, C = ctx.saved_tensors
        grad = grad.contiguous()
        read = states.bmm(C.mT).view(grad.shape)
        grad_decay = read.mul_(grad).sum(2, keepdim=True)
        grad_read = torch.mul(grad, decay, out=read).flatten(1, 2)
        return grad, grad_read.bmm(C), grad_decay, grad_read.mT.bmm(states)


class WithinChunks(torch.autograd.Function):
    """Each chunk as attention with decays, plus the skip through D [G, R, 1, 1].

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
            mixing = _decays(log_decay[part]).mul_(scores[part])
            add_batched_product(y[part], x[part] * dt[part], mixing)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, dt, log_decay, B, C, D = ctx.saved_tensors
        grad_x, scores, found = _skipped(grad, D), _scores(B, C), []
        is_later, _ = _triangles(x.shape[3], x.dtype, x.device)
        for part in _parts(x):
            own, decay = x[part], _decays(log_decay[part])
            grad_mixing = batched_product((own * dt[part]).mT, grad[part]).mul_(decay)
            grad_scores = grad_mixing.sum(1)
            grad_inputs = batched_product(grad[part], decay.mul_(scores[part]).mT)
            grad_x[part].addcmul_(grad_inputs, dt[part])
            # Token t's decay lies on every path j < t <= i. Summing those alone, and not taking
            # rows from columns, leaves no rounding error where a strong decay has no gradient.
            paths = _running_sums(grad_mixing.mul_(scores[part]).mT).mT.mul_(is_later).sum(-1)
            found.append((_dot(grad_inputs, own), paths, grad_scores))
        grad_D = (grad * x).unflatten(0, (-1, len(D))).sum((0, 3, 4)).view_as(D)
        grad_dt, paths, grad_scores = (
            torch.cat(each) if len(each) > 1 else each[0] for each in zip(*found, strict=True)
        )
        grad_scores, grad_decay = grad_scores.triu_(), paths.roll(1, -1)[:, :, None]
        return grad_x, grad_dt, grad_decay, grad_scores.bmm(C), grad_scores.mT.bmm(B), grad_D


def _parts(x: Tensor) -> Iterator[slice]:
    count, heads, _, size = x.shape
    step = max(1, (ENTRIES_ON_CPU if x.is_cpu else ENTRIES_ON_DEVICE) // (heads * size * size))
    return (slice(start, start + step) for start in range(0, count, step))


def _skipped(x: Tensor, D: Tensor) -> Tensor:
    return (x.unflatten(0, (-1, len(D))) * D).flatten(0, 1)


def _running_sums(x: Tensor) -> Tensor:
    """Along the last axis. In half precision a matmul sums in fp32, with no fp32 copy."""
    if x.element_size() > 2:
        return x.cumsum_(-1)
    ones = _triangles(x.shape[-1], x.dtype, x.device)[1]
    return x @ ones if x.is_contiguous() else (ones.T @ x.mT).mT


def _decays(log_decay: Tensor) -> Tensor:
    """[n, R, Q, Q], whose entry (j, i) is exp(the sum over j < t <= i)."""
    is_later, _ = _triangles(log_decay.shape[-1], log_decay.dtype, log_decay.device)
    # The CPU's `exp` is twenty times slower where it underflows, and an NPU's `exp2` is a power.
    if log_decay.is_cpu and log_decay.element_size() > 2:
        return _running_sums(log_decay * math.log2(math.e) * is_later).exp2_()
    return _running_sums(log_decay * is_later).exp_()


def _scores(B: Tensor, C: Tensor) -> Tensor:
    """[n, 1, Q, Q], and 0 where the source comes after the reader."""
    return B.bmm(C.mT).triu_().unsqueeze(1)
