"""A router's choice of experts, on torch_npu's kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import use_kernel


def is_usable(logits: Tensor, top_k: int, groups: int, kept: int, best: int | None = None) -> bool:
    """A group counts as its `best` experts. By default that is `top_k // kept`, as in Megatron."""
    size, best = logits.shape[1] // groups, best or top_k // kept
    limits = {
        "more than 2 experts a group": size > 2,
        "at most 2048 experts, with groups rounded up to 32": groups * (size + -size % 32) <= 2048,
        "groups that count as their best one or two": kept == groups or best in (1, 2),
    }
    return use_kernel("top-k routing", logits, limits)


def choice(scores: Tensor, top_k: int, groups: int, kept: int, best: int | None) -> Tensor:
    """The `top_k` best experts in the best `kept` of `groups`: [T, top_k], from scores [T, E]."""
    if kept < groups:
        grouped = scores.unflatten(1, (groups, -1))
        ranked = grouped.topk(best or top_k // kept).values.sum(2).topk(kept).indices
        is_out = scores.new_ones(len(scores), groups, dtype=torch.bool).scatter_(1, ranked, False)
        scores = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    return scores.topk(top_k).indices


def softmax_choice(
    logits: Tensor, top_k: int, groups: int, kept: int, bias: Tensor | None, best: int | None
) -> Tensor:
    """`choice`, by the softmax of the logits plus `bias`."""
    return _kernel(logits.detach(), top_k, groups, kept, best, bias=bias)[1]


def sigmoid_routing(
    logits: Tensor,
    top_k: int,
    groups: int,
    kept: int,
    bias: Tensor | None,
    scale: float,
    best: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The chosen experts' weights, which sum to `scale`, and the choice, by scores plus `bias`."""
    return _Sigmoid.apply(logits, (top_k, groups, kept, best), bias, scale)


def _kernel(logits: Tensor, top_k: int, groups: int, kept: int, best: Any, **options: Any) -> tuple:
    mode = (best or top_k // kept) - 1 if kept < groups else 0
    weights, chosen, _ = torch.ops.npu.npu_moe_gating_top_k(
        logits, top_k, group_count=groups, k_group=kept, group_select_mode=mode, **options
    )
    return weights, chosen.long()


class _Sigmoid(torch.autograd.Function):
    """The operator's own derivative needs a newer CANN than the operator does."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, counts: Any, bias: Any, scale: float) -> tuple:
        options = {"bias": bias, "norm_type": 1, "routed_scaling_factor": scale}
        weights, chosen = _kernel(logits, *counts, **options)
        ctx.save_for_backward(logits, weights, chosen)
        ctx.mark_non_differentiable(chosen)
        ctx.set_materialize_grads(False)
        ctx.scale = scale
        return weights, chosen

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple:
        if grad is None:
            return (None,) * 4
        logits, weights, chosen = ctx.saved_tensors
        # With respect to the log of each score, whose derivative is 1 - sigmoid.
        logs = (terms := grad * weights).addcmul(weights, terms.sum(1, True), value=-1 / ctx.scale)
        logs.addcmul_(logs, logits.gather(1, chosen).sigmoid_(), value=-1)
        return torch.zeros_like(logits).scatter_(1, chosen, logs), None, None, None
