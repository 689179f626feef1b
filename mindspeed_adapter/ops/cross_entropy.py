"""Cross-entropy over one slice of the vocabulary, as its forward and backward steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.dispatch import at_least_fp32, use_kernel


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def slice_loss(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss as if this slice were the whole vocabulary, the target's logit, and `kept(logits)`.

    logits: [T, V]. target: [T], in [0, V). The first two are [T] in fp32, and their sum is the
    log-sum-exp. Not differentiable: see `slice_gradient`.
    """
    picked = at_least_fp32(logits.gather(1, target[:, None])[:, 0])
    if logits.dtype == torch.bfloat16:
        largest, place = logits.max(1, keepdim=True)
        probs = kept(logits)
        return (largest[:, 0] - picked) + _surprise(probs, place), picked, probs
    wide = at_least_fp32(logits)  # The kernel returns the loss in its input's dtype.
    if use_kernel("cross_entropy", wide, {"at most 200,000 tokens": len(wide) <= 200_000}):
        return (
            torch.ops.npu.npu_cross_entropy_loss(wide, target, reduction="none")[0],
            picked,
            logits,
        )
    return F.cross_entropy(wide, target, reduction="none"), picked, logits


def kept(logits: Tensor) -> Tensor:
    """What backward needs: the softmax in bf16, whose range is fp32's, and otherwise the logits."""
    return logits.softmax(1) if logits.dtype == torch.bfloat16 else logits


def _surprise(probs: Tensor, place: Tensor) -> Tensor:
    """-log of each row's largest probability, within 0.004, and within 0.8% where it is small.

    Near 1, bf16 cannot hold the distance to 1. The sum of the other entries does.
    """
    largest = probs.gather(1, place)
    others = probs.scatter_(1, place, 0).sum(1).float()
    probs.scatter_(1, place, largest)
    return -torch.where(others < 0.25, torch.log1p(-others), largest[:, 0].float().log())


def slice_gradient(
    saved: Tensor, target: Tensor, loss: Tensor, spread: Tensor, pull: Tensor
) -> Tensor:
    """spread * softmax(logits) - pull * one_hot(target).

    saved: [T, V], and loss: [T], from `slice_loss`. target, spread, pull: [T]. Returns [T, V].
    """
    if saved.dtype != torch.bfloat16:
        grad = saved.softmax(-1, dtype=spread.dtype).mul_(spread[:, None])
        return grad.scatter_add_(1, target[:, None], -pull[:, None]).to(saved.dtype)
    # The target's entry takes the same rounded factor as the others, so that a row sums to 0.
    factor = spread.to(saved.dtype)
    at_label = factor * torch.expm1(-loss) + (spread - pull)
    # With no pull the target is any column, whose gradient may be far below that rounding.
    at_target = torch.where(pull == 0, factor * torch.exp(-loss), at_label)
    return (saved * factor[:, None]).scatter_(
        1, target[:, None], at_target[:, None].to(saved.dtype)
    )
