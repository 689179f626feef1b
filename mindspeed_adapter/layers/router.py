"""Megatron's top-k routing, with the NPU's kernel and MindSpeed's two changes."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mindspeed_adapter.ops.dispatch import at_least_fp32
from mindspeed_adapter.ops.top_k import choose_experts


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
    is_own = config.fix_router or must_normalise(config)
    if not is_own and (options.get("fused") or options.get("dense_output")):
        return upstream(logits, topk, scaling_factor=scaling_factor, **options)
    wide = at_least_fp32(logits)
    options |= {"precomputed_indices": _choice(wide, topk, **options)}
    # Megatron sorts the k only while gradients are on, and a recomputed pass must match the first.
    with torch.enable_grad():
        options |= {"fused": False, "dense_output": True}
        weights, chosen = upstream(wide, topk, **options)
    if must_normalise(config):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if scaling_factor:
        weights = weights * scaling_factor
    if config.fix_router:
        turns = torch.arange(chosen.numel(), device=chosen.device)
        chosen = turns.remainder_(logits.shape[1]).view_as(chosen)
    routing_map = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
    vars(routing_map)["top_indices"] = chosen  # The dispatcher need not find them again.
    return torch.zeros_like(logits).scatter(1, chosen, weights.to(logits.dtype)), routing_map


def _choice(
    logits: Tensor,
    topk: int,
    score_function: str = "softmax",
    expert_bias: Tensor | None = None,
    num_groups: int | None = None,
    group_topk: int | None = None,
    precomputed_indices: Tensor | None = None,
    **others: Any,
) -> Tensor | None:
    """None leaves it to Megatron, which computes the chosen experts' weights either way."""
    is_sigmoid = score_function == "sigmoid"
    # Otherwise Megatron ranks groups by their logits, and the kernel by their probabilities.
    is_softmax = score_function == "softmax" and (others.get("use_pre_softmax") or not group_topk)
    if (
        precomputed_indices is not None
        or others.get("router_replay")
        or not (is_sigmoid or is_softmax)
    ):
        return precomputed_indices
    bias = expert_bias.float() if is_sigmoid and expert_bias is not None else None
    groups = (num_groups or 1, group_topk) if group_topk else (1, 1)
    return choose_experts(logits, topk, is_sigmoid, bias, *groups)
