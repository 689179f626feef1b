"""Megatron's top-k routing, with the NPU's kernel, and the rules that Megatron lacks."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from mindspeed_adapter.ops import top_k
from mindspeed_adapter.ops.dispatch import at_least_fp32
from mindspeed_adapter.patching.swap import swapped


def must_normalise(config: TransformerConfig) -> bool:
    """In every other case Megatron's weights sum to 1 already."""
    if config.moe_router_score_function == "softmax":
        return config.norm_topk_prob and config.moe_router_pre_softmax
    return config.norm_topk_prob and config.moe_router_topk == 1


def has_own_choice(config: TransformerConfig) -> bool:
    """Megatron has one way to score a group, and adds no bias to a softmax."""
    is_softmax = config.moe_router_score_function == "softmax"
    is_grouped = config.moe_router_group_topk and config.moe_router_group_score_topk
    return bool(is_grouped or (is_softmax and config.moe_router_enable_expert_bias))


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
    is_own = config.fix_router or must_normalise(config) or has_own_choice(config)
    if not is_own and (options.get("fused") or options.get("dense_output")):
        return upstream(logits, topk, scaling_factor=scaling_factor, **options)
    options |= {"fused": False, "dense_output": True}
    scale = scaling_factor or 1.0
    # A replayed or given choice may name an expert twice, which the map counts once.
    may_repeat = options.get("router_replay") or options.get("precomputed_indices") is not None
    weights, chosen = _choose(upstream, config, at_least_fp32(logits), topk, scale, options)
    if config.fix_router:
        turns = torch.arange(chosen.numel(), device=chosen.device)
        chosen = turns.remainder_(logits.shape[1]).view_as(chosen)
    weights = weights.to(logits.dtype)
    probs = torch.zeros_like(logits).scatter(1, chosen, weights)
    routing_map = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
    # The dispatcher need not find them again, unless something makes other tables of these.
    if not may_repeat:
        vars(routing_map)["top_indices"], vars(probs)["top_values"] = chosen, (chosen, weights)
    return probs, routing_map


def _choose(
    upstream: Callable, config: Any, logits: Tensor, topk: int, scale: float, options: dict
) -> tuple[Tensor, Tensor]:
    """The weights and the experts, both [T, topk]."""
    kind, kept = options.get("score_function", "softmax"), options.get("group_topk")
    groups: tuple[int, int] = (options["num_groups"], kept) if kept else (1, 1)
    is_own = has_own_choice(config)
    is_free = not options.get("router_replay") and options.get("precomputed_indices") is None
    # Quantile balancing gathers its statistics while it chooses.
    is_free &= "quantile_balancing" not in config.moe_router_load_balancing_type
    best, bias = config.moe_router_group_score_topk, options.get("expert_bias")
    bias = None if bias is None else bias.float()
    if is_free and kind == "sigmoid" and topk > 1 and top_k.is_usable(logits, topk, *groups, best):
        return top_k.sigmoid_routing(logits, topk, *groups, bias, scale, best)
    # Megatron would otherwise rank groups by their logits, and the kernel ranks probabilities.
    is_softmax = kind == "softmax" and (options.get("use_pre_softmax") or not kept or is_own)
    if is_free and is_softmax and top_k.is_usable(logits, topk, *groups, best):
        options |= {"precomputed_indices": top_k.softmax_choice(logits, topk, *groups, bias, best)}

    def choose(scores: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Megatron has added the bias to any other scores, and its softmax may come later."""
        ranked = scores.detach()
        if kind == "softmax":
            ranked = ranked if options.get("use_pre_softmax") else ranked.softmax(1)
            ranked = ranked if bias is None else ranked + bias
        chosen = top_k.choice(ranked, topk, *groups, best)
        return scores.gather(1, chosen), chosen

    if is_own:  # Standing in for its choice in groups, ours is recorded and replayed as that is.
        options |= {"num_groups": groups[0], "group_topk": groups[1]}
    in_groups = choose if is_own else moe_utils.group_limited_topk
    # Megatron sorts the k only while gradients are on, and a recomputed pass must match the first.
    with torch.enable_grad(), swapped(moe_utils, group_limited_topk=in_groups):
        weights, chosen = upstream(logits, topk, **options)
    if must_normalise(config):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights if scale == 1 else weights * scale, chosen
