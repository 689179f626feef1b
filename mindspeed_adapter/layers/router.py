"""MindSpeed's two changes to Megatron's top-k routing."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mindspeed_adapter.ops.dispatch import at_least_fp32


def must_normalise(config: TransformerConfig) -> bool:
    """In every other case Megatron's weights sum to 1 already."""
    if config.moe_router_score_function == "softmax":
        return config.norm_topk_prob and config.moe_router_pre_softmax
    return config.norm_topk_prob and config.moe_router_topk == 1


def route(
    upstream: Callable,
    config: TransformerConfig,
    logits: Tensor,
    topk: int,
    scaling_factor: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """`upstream` is Megatron's `topk_routing_with_score_function`. logits: [T, E].

    Returns the weights, zero for an expert that is not chosen, and the choice: both [T, E].
    """
    # Megatron sorts the k only while gradients are on, and a recomputed pass must match the first.
    with torch.enable_grad():
        options |= {"fused": False, "dense_output": True}
        weights, chosen = upstream(at_least_fp32(logits), topk, **options)
    if must_normalise(config):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if scaling_factor:
        weights = weights * scaling_factor
    if config.fix_router:
        turns = torch.arange(chosen.numel(), device=chosen.device)
        chosen = turns.remainder_(logits.shape[1]).view_as(chosen)
    return (
        torch.zeros_like(logits).scatter(1, chosen, weights.to(logits.dtype)),
        torch.zeros_like(logits, dtype=torch.int32).scatter_(1, chosen, 1).bool(),
    )
