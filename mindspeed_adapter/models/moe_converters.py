"""What config.json says of routers, of the layers that have experts, and of MTP layers."""

from argparse import Namespace
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.models.converters import require
from mindspeed_adapter.models.describe import layer_pattern, normalisation
from mindspeed_adapter.models.family import Converter


def _is_normalised(args: Namespace) -> bool:
    return args.norm_topk_prob or (args.moe_router_topk > 1 and not args.moe_router_pre_softmax)


def layer_kinds(args: Namespace) -> list[int]:
    return [1] * args.num_layers if args.moe_layer_freq == 1 else args.moe_layer_freq


def _layers_from_hf(config: Any) -> dict[str, Any]:
    require("moe_layer_freq", getattr(config, "moe_layer_freq", 1), 1)
    kinds = [layer >= config.first_k_dense_replace for layer in range(config.num_hidden_layers)]
    shared = (config.n_shared_experts or 0) * config.moe_intermediate_size
    return {
        "moe_layer_freq": layer_pattern(kinds),
        "moe_shared_expert_intermediate_size": shared or None,
        "mtp_num_layers": getattr(config, "num_nextn_predict_layers", 0) or None,
    }


def _layers_to_hf(args: Namespace) -> dict[str, Any]:
    return {
        "first_k_dense_replace": [*layer_kinds(args), 1].index(1),
        "n_shared_experts": (args.moe_shared_expert_intermediate_size or 0)
        // args.moe_ffn_hidden_size,
        "num_nextn_predict_layers": args.mtp_num_layers or 0,
    }


def _router_from_hf(config: Any) -> dict[str, Any]:
    topk, groups, kept = config.num_experts_per_tok, config.n_group, config.topk_group
    # Only the published code reads these two. transformers assumes them.
    require("scoring_func", getattr(config, "scoring_func", "sigmoid"), "sigmoid")
    require("topk_method", getattr(config, "topk_method", "noaux_tc"), "noaux_tc")
    if topk > 1:  # Megatron always normalises sigmoid scores.
        require("norm_topk_prob", config.norm_topk_prob, True)
    if groups == kept:
        groups = kept = None
    elif topk // kept != 2:
        raise AdapterError(
            f"transformers scores a group of experts by its best 2, and Megatron by its best "
            f"{topk // kept} (num_experts_per_tok {topk} // topk_group {kept}). They must agree."
        )
    factor = config.routed_scaling_factor
    return normalisation("sigmoid", topk, config.norm_topk_prob) | {
        "moe_router_num_groups": groups,
        "moe_router_group_topk": kept,
        "moe_router_topk_scaling_factor": None if factor == 1 else factor,
    }


def _router_to_hf(args: Namespace) -> dict[str, Any]:
    return {
        "n_group": args.moe_router_num_groups or 1,
        "topk_group": args.moe_router_group_topk or 1,
        "norm_topk_prob": _is_normalised(args),
        "routed_scaling_factor": float(args.moe_router_topk_scaling_factor or 1),
    }


SIZES = {"moe_ffn_hidden_size": "moe_intermediate_size", "moe_router_topk": "num_experts_per_tok"}
SIGMOID = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_dtype": "fp32",
}
NORMALISED_SOFTMAX = Converter(
    lambda config: normalisation("softmax", config.num_experts_per_tok, True), lambda _: {}
)
SOFTMAX = Converter(
    lambda config: normalisation("softmax", config.num_experts_per_tok, config.norm_topk_prob),
    lambda args: {"norm_topk_prob": _is_normalised(args)},
)
GROUPED_EXPERTS = (
    Converter(_layers_from_hf, _layers_to_hf),
    Converter(_router_from_hf, _router_to_hf),
)
