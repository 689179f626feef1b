"""Cross-entropy over one slice of the vocabulary, as its forward and backward steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.dispatch import at_least_fp32, use_kernel


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def slice_loss(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The loss as if this slice were the whole vocabulary, and the target's logit.

    logits: [T, V]. target: [T], in [0, V). Returns two [T] in fp32; their sum is the
    log-sum-exp. Not differentiable: see `slice_gradient`.
    """
    # The kernel returns the loss in its input's dtype, and bf16 is too coarse for that.
    logits = at_least_fp32(logits)
    if use_kernel("cross_entropy", logits, {"at most 200,000 tokens": len(logits) <= 200_000}):
        loss = torch.ops.npu.npu_cross_entropy_loss(logits, target, reduction="none")[0]
    else:
        loss = F.cross_entropy(logits, target, reduction="none")
    return loss, logits.gather(1, target[:, None])[:, 0]


def slice_gradient(logits: Tensor, target: Tensor, spread: Tensor, pull: Tensor) -> Tensor:
    """spread * softmax(logits) - pull * one_hot(target).

    logits: [T, V]. target, spread, pull: [T]. Returns [T, V] in the logits' dtype.
    """
    grad = logits.softmax(-1, dtype=spread.dtype).mul_(spread[:, None])
    return grad.scatter_add_(1, target[:, None], -pull[:, None]).to(logits.dtype)
