"""Hunyuan 3: GLM-4.5's kind of layer, with whole RoPE and no groups of experts."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from mindspeed_adapter.models import converters, decoder, glm, moe_converters
from mindspeed_adapter.models.describe import layer_pattern
from mindspeed_adapter.models.family import Converter

NAMES = {
    "gate.weight": "router.gate.weight",
    "gate.e_score_correction_bias": "expert_bias",
    "shared_experts": "shared_mlp",
    "shared_head.norm": "final_layernorm",
}


def _weights(args: Namespace) -> decoder.Weights:
    for weight in decoder.renamed(decoder.weights(args), NAMES):
        # transformers renames the shared expert as it loads, so PEFT would not find it.
        yield replace(weight, copies=(), peft_adapts="shared" not in weight.name)


def _kinds_from_hf(config: Any) -> dict[str, Any]:
    """transformers reads only these, and the engines only `first_k_dense_replace`."""
    kinds = [kind == "sparse" for kind in config.mlp_layer_types]
    dense = [*kinds, True].index(True)
    converters.require(
        "first_k_dense_replace", getattr(config, "first_k_dense_replace", dense), dense
    )
    return {"moe_layer_freq": layer_pattern(kinds)}


def _kinds_to_hf(args: Namespace) -> dict[str, Any]:
    return {"mlp_layer_types": [("dense", "sparse")[x] for x in moe_converters.layer_kinds(args)]}


HY_V3 = glm.GLM4_MOE.derive(
    "hy_v3",
    "HYV3ForCausalLM",
    config_mapping={"num_experts": "num_experts", "add_qkv_bias": None, "qk_layernorm": None},
    fixed={"qk_layernorm": True},
    converters=(
        *(*converters.USUAL, moe_converters.layers("num_shared_experts")),
        *(moe_converters.NORMALISED_SIGMOID, moe_converters.scaling("router_scaling_factor")),
        Converter(_kinds_from_hf, _kinds_to_hf),
        *(converters.only(x, False) for x in ("attention_bias", "mlp_bias")),
        *(converters.only(x, True) for x in ("qk_norm", "route_norm", "moe_router_use_sigmoid")),
        converters.only("moe_router_enable_expert_bias", True),
    ),
    weights=_weights,
    engine_entries=lambda args: {"expert_hidden_dim": args.moe_ffn_hidden_size},
    aliases=("HYV3",),
)
