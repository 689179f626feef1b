"""The output layer and cross-entropy, with the vocabulary split over a group.

Each rank holds an equal slice of the vocabulary. One all-gather of two numbers a token joins them.
A label outside the vocabulary, such as -100, matches no logit: its loss is finite, and the caller
masks it. With `tokens`, the columns from that number on only pad the vocabulary, and take no
probability.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.cross_entropy import kept, slice_gradient, slice_loss, soft_cap
from mindspeed_adapter.ops.linear import accumulates, add_product

NEVER = -3e4  # A logit that fp16 can hold. Infinity would make NaN of a slice that is all padding.


def hide_padding(logits: Tensor, tokens: int | None, group: dist.ProcessGroup | None) -> Tensor:
    """In place, and unseen by autograd: those columns' gradients come out as zero anyway."""
    width = logits.shape[-1]
    first = 0 if group is None else width * group.rank()
    if tokens is not None and tokens < first + width:
        logits.detach()[..., max(tokens - first, 0) :] = NEVER
    return logits


def cross_entropy(logits: Tensor, labels: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Per-token losses. Keeps one tensor of the logits' size and dtype.

    logits: [..., V / ranks]. labels: [...]. Returns [...] in fp32.
    """
    flat = logits.reshape(-1, logits.shape[-1])
    return _FromLogits.apply(flat, labels.reshape(-1), group).view(labels.shape)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    chunk: int,
    group: dist.ProcessGroup | None = None,
    softcap: float | None = None,
    tokens: int | None = None,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, labels)`, with logits for only `chunk` tokens at a time.

    hidden: [..., H], the same on every rank. weight: [V / ranks, H]. labels: [...].
    Returns [...] in fp32. The gradient of `hidden` is this rank's share: the caller sums it.
    """
    flat = hidden.reshape(-1, hidden.shape[-1])
    is_frozen = torch.is_grad_enabled() and hidden.requires_grad and not weight.requires_grad

    def logits(hidden: Tensor, weight: Tensor) -> Tensor:
        return hide_padding(soft_cap(hidden @ weight.T, softcap), tokens, group)

    inputs = (flat, weight, labels.reshape(-1), chunk, group, logits)
    if is_frozen and not softcap:
        return _ThroughFrozen.apply(*inputs).view(labels.shape)
    return _FromHidden.apply(*inputs, softcap).view(labels.shape)


def _localise(labels: Tensor, width: int, group: dist.ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """Each label's column in this rank's slice or else the first, and whether it is there."""
    shifted = labels - width * group.rank() if group is not None and group.rank() else labels
    target = shifted * (shifted == shifted.clamp(0, width - 1))
    return target, target == shifted


def _join(
    loss: Tensor, picked: Tensor, is_here: Tensor, group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor | None]:
    """The loss over the whole vocabulary, and this slice's share of the probability."""
    if group is None or group.size() == 1:
        return torch.where(is_here, loss, loss + picked), None
    mine = torch.stack((loss + picked, torch.where(is_here, picked, 0)))
    every = mine.new_empty(2 * group.size(), len(loss))
    dist.all_gather_into_tensor(every, mine, group=group)
    total = every[0::2].logsumexp(0)
    return total - every[1::2].sum(0), (mine[0] - total).exp()


def _weights(grad: Tensor, share: Tensor | None, is_here: Tensor) -> tuple[Tensor, Tensor]:
    return grad if share is None else grad * share, grad * is_here


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, group: Any) -> Tensor:
        target, is_here = _localise(labels, logits.shape[1], group)
        own, picked, saved = slice_loss(logits, target)
        loss, share = _join(own, picked, is_here, group)
        ctx.save_for_backward(saved, target, own, is_here, share)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        saved, target, own, is_here, share = ctx.saved_tensors
        return slice_gradient(saved, target, own, *_weights(grad, share, is_here)), None, None


class _FromHidden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        chunk: int,
        group: Any,
        logits: Callable,
        cap: Any,
    ) -> Tensor:
        target, is_here = _localise(labels, len(weight), group)
        chunks = zip(hidden.split(chunk), target.split(chunk), strict=True)
        found = (slice_loss(logits(h, weight), t)[:2] for h, t in chunks)
        own, picked = map(torch.cat, zip(*found, strict=True))
        loss, share = _join(own, picked, is_here, group)
        ctx.save_for_backward(hidden, target, own, is_here, share)
        ctx.weight, ctx.chunk, ctx.cap, ctx.logits = weight, chunk, cap, logits
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, target, own, is_here, share), weight = ctx.saved_tensors, ctx.weight
        grad_hidden, total = hidden.new_empty(hidden.shape), None
        # Summed in fp32, so that the error does not grow with the number of chunks.
        is_direct = accumulates(weight) and weight.main_grad.dtype == grad.dtype
        if ctx.needs_input_grad[1]:
            total = weight.main_grad if is_direct else torch.zeros_like(weight, dtype=grad.dtype)
        columns = (hidden, grad_hidden, target, own, *_weights(grad, share, is_here))
        for h, grad_h, *rest in zip(*(column.split(ctx.chunk) for column in columns), strict=True):
            grad_logits = slice_gradient(kept(logits := ctx.logits(h, weight)), *rest)
            if ctx.cap:
                grad_logits.mul_(1 - logits.div_(ctx.cap).square_().clamp_(max=1))
            del logits
            grad_h.copy_(grad_logits @ weight)
            if total is not None:
                add_product(total, getattr(weight, "accumulation_kernel", "auto"), grad_logits, h)
        grad_weight = None if total is None or is_direct else total.to(weight.dtype)
        return grad_hidden, grad_weight, *[None] * 5


class _ThroughFrozen(torch.autograd.Function):
    """With no weight gradient, a token's gradient is a multiple of a row that forward can compute.

    So the logits are neither kept nor made twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        chunk: int,
        group: Any,
        make: Callable,
    ) -> Tensor:
        target, is_here = _localise(labels, len(weight), group)
        found = []
        for h, t in zip(hidden.split(chunk), target.split(chunk), strict=True):
            loss, picked, saved = slice_loss(make(h, weight), t)
            ones = torch.ones_like(loss)
            found.append((loss, picked, slice_gradient(saved, t, loss, ones, ones) @ weight))
        loss, picked, rows = map(torch.cat, zip(*found, strict=True))
        loss, share = _join(loss, picked, is_here, group)
        ctx.save_for_backward(rows, weight, target, is_here, share)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, target, is_here, share = ctx.saved_tensors
        spread, pull = (each[:, None] for each in _weights(grad, share, is_here))
        grad_hidden = (rows * spread).addcmul_(weight[target], spread - pull)
        return grad_hidden.to(rows.dtype), *[None] * 5
