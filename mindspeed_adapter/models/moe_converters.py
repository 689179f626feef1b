"""What config.json says of routers, of the layers that have experts, and of MTP layers."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from mindspeed_adapter.models.converters import nullable, require
from mindspeed_adapter.models.describe import layer_pattern, normalisation
from mindspeed_adapter.models.family import Converter


def _is_normalised(args: Namespace) -> bool:
    return args.norm_topk_prob or (args.moe_router_topk > 1 and not args.moe_router_pre_softmax)


def layer_kinds(args: Namespace) -> list[int]:
    return [1] * args.num_layers if args.moe_layer_freq == 1 else args.moe_layer_freq


def layers(shared: str = "n_shared_experts") -> Converter:
    """Dense layers come first. `shared` is the entry that counts the shared experts."""

    def from_hf(config: Any) -> dict[str, Any]:
        require("moe_layer_freq", getattr(config, "moe_layer_freq", 1), 1)
        dense = getattr(config, "first_k_dense_replace", 1)
        width = (getattr(config, shared) or 0) * config.moe_intermediate_size
        return {
            "moe_layer_freq": layer_pattern(n >= dense for n in range(config.num_hidden_layers)),
            "moe_shared_expert_intermediate_size": width or None,
            "mtp_num_layers": getattr(config, "num_nextn_predict_layers", 0) or None,
        }

    def to_hf(args: Namespace) -> dict[str, Any]:
        return {
            "first_k_dense_replace": [*layer_kinds(args), 1].index(1),
            shared: (args.moe_shared_expert_intermediate_size or 0) // args.moe_ffn_hidden_size,
            "num_nextn_predict_layers": args.mtp_num_layers or 0,
        }

    return Converter(from_hf, to_hf)


def scaling(entry: str = "routed_scaling_factor") -> Converter:
    name = "moe_router_topk_scaling_factor"
    return Converter(
        lambda config: {name: None if (factor := getattr(config, entry)) == 1 else factor},
        lambda args: {entry: float(getattr(args, name) or 1)},
    )


def groups(config: Any, best: int) -> dict[str, Any]:
    """A group's score is the sum of its `best` experts'."""
    if config.n_group == config.topk_group:
        return {}
    return {
        "moe_router_num_groups": config.n_group,
        "moe_router_group_topk": config.topk_group,
        "moe_router_group_score_topk": best,
    }


def _router_from_hf(config: Any) -> dict[str, Any]:
    # Only the published code reads these two. transformers assumes them.
    require("scoring_func", getattr(config, "scoring_func", "sigmoid"), "sigmoid")
    require("topk_method", getattr(config, "topk_method", "noaux_tc"), "noaux_tc")
    if (topk := config.num_experts_per_tok) > 1:  # Megatron always normalises sigmoid scores.
        require("norm_topk_prob", config.norm_topk_prob, True)
    return normalisation("sigmoid", topk, config.norm_topk_prob) | groups(config, best=2)


def _router_to_hf(args: Namespace) -> dict[str, Any]:
    return {
        "n_group": args.moe_router_num_groups or 1,
        "topk_group": args.moe_router_group_topk or 1,
        "norm_topk_prob": _is_normalised(args),
    }


def optional(
    is_on: Callable[[Any], Any], mapping: dict[str, str], fixed: dict, *converters: Converter
) -> Converter:
    """What a family has only if `is_on(config)`: its experts."""
    converters = (nullable(mapping), *converters)

    def from_hf(config: Any) -> dict[str, Any]:
        if not is_on(config):
            return {}
        return fixed | {n: x for each in converters for n, x in each.from_hf(config).items()}

    def to_hf(args: Namespace) -> dict[str, Any]:
        if not args.num_experts:
            return {mapping["num_experts"]: 0}
        return {n: x for each in converters for n, x in each.to_hf(args).items()}

    return Converter(from_hf, to_hf)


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
NORMALISED_SIGMOID = Converter(
    lambda config: normalisation("sigmoid", config.num_experts_per_tok, True), lambda _: {}
)
GROUPED_SIGMOID = (Converter(_router_from_hf, _router_to_hf), scaling())
GROUPED_EXPERTS = (layers(), *GROUPED_SIGMOID)
