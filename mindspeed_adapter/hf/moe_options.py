"""What config.json says of routers, of the layers that have experts, and of token prediction."""

from argparse import Namespace
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.moe_settings import layer_pattern, normalisation
from mindspeed_adapter.hf.options import require
from mindspeed_adapter.hf.table import Option


def _is_normalised(s: Namespace) -> bool:
    return s.norm_topk_prob or (s.moe_router_topk > 1 and not s.moe_router_pre_softmax)


def _kinds(s: Namespace) -> list[int]:
    return [1] * s.num_layers if s.moe_layer_freq == 1 else s.moe_layer_freq


def _qwen_layers(config: Any) -> dict[str, Any]:
    kinds = [
        layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
        for layer in range(config.num_hidden_layers)
    ]
    return {"moe_layer_freq": layer_pattern(kinds)}


def _qwen_layers_config(s: Namespace) -> dict[str, Any]:
    dense = [layer for layer, kind in enumerate(_kinds(s)) if not kind]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def _deepseek_layers(config: Any) -> dict[str, Any]:
    require("moe_layer_freq", getattr(config, "moe_layer_freq", 1), 1)
    kinds = [layer >= config.first_k_dense_replace for layer in range(config.num_hidden_layers)]
    shared = (config.n_shared_experts or 0) * config.moe_intermediate_size
    return {
        "moe_layer_freq": layer_pattern(kinds),
        "moe_shared_expert_intermediate_size": shared or None,
        "mtp_num_layers": config.num_mtp_layers or None,
    }


def _deepseek_layers_config(s: Namespace) -> dict[str, Any]:
    return {
        "first_k_dense_replace": [*_kinds(s), 1].index(1),
        "n_shared_experts": (s.moe_shared_expert_intermediate_size or 0) // s.moe_ffn_hidden_size,
        "num_nextn_predict_layers": s.mtp_num_layers or 0,
    }


def _deepseek_router(config: Any) -> dict[str, Any]:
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


def _deepseek_router_config(s: Namespace) -> dict[str, Any]:
    return {
        "n_group": s.moe_router_num_groups or 1,
        "topk_group": s.moe_router_group_topk or 1,
        "norm_topk_prob": _is_normalised(s),
        "routed_scaling_factor": float(s.moe_router_topk_scaling_factor or 1),
    }


MIXTRAL_ROUTER = Option(
    lambda config: normalisation("softmax", config.num_experts_per_tok, True), lambda _: {}
)
QWEN_ROUTER = Option(
    lambda config: normalisation("softmax", config.num_experts_per_tok, config.norm_topk_prob),
    lambda s: {"norm_topk_prob": _is_normalised(s)},
)
QWEN_LAYERS = Option(_qwen_layers, _qwen_layers_config)
DEEPSEEK_EXPERTS = (
    Option(_deepseek_layers, _deepseek_layers_config),
    Option(_deepseek_router, _deepseek_router_config),
)
