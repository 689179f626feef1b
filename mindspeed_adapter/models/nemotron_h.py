"""Nemotron-H and Nemotron 3: each layer is Mamba2, attention without RoPE, an MLP or experts."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mindspeed_adapter.models import converters, decoder, mamba, moe_converters
from mindspeed_adapter.models.family import Converter

UNGATED = ("up_proj", "down_proj")
NAMES = {"self_attn": "mixer", "input_layernorm": "norm", decoder.MLP_NORM: "norm"}
EXPERTS = {
    **moe_converters.SIZES,
    "num_experts": "n_routed_experts",
    "moe_shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
}


LAYERS = {
    "*": lambda args: decoder.renamed(decoder.attention(args), NAMES),
    "-": lambda args: decoder.renamed(decoder.mlp(args, "norm", UNGATED), {"mlp.": "mixer."}),
    "E": lambda args: decoder.renamed(decoder.experts(args, "mixer", UNGATED), NAMES),
}


def _weights(args: Namespace) -> decoder.Weights:
    """transformers renames the backbone as it loads, so PEFT would find no layer."""
    return (replace(weight, peft_adapts=False) for weight in mamba.weights(args, LAYERS))


def _from_hf(config: Any) -> dict[str, Any]:
    pattern, inner = config.hybrid_override_pattern, config.mamba_num_heads * config.mamba_head_dim
    head = getattr(config, "attention_head_dim", config.head_dim)  # The first models' name for it.
    converters.require("attention_head_dim", head, config.head_dim)
    return {
        "hybrid_layer_pattern": pattern if set(pattern) - {"M"} else None,
        "mamba_expand": inner // config.hidden_size or 1,  # `expand` is not read.
        # No run has them, so an export's config.json must not be the source's.
        "mtp_num_layers": config.num_nextn_predict_layers or None,
    }


def _pattern(args: Namespace) -> str:
    return args.hybrid_layer_pattern or "M" * args.num_layers


def _to_hf(args: Namespace) -> dict[str, Any]:
    # A source's list of layers would override the pattern.
    entries = {"layers_block_type": None, "num_nextn_predict_layers": 0}
    return {**entries, "hybrid_override_pattern": _pattern(args)}


def _notices(config: dict, args: Namespace) -> Iterator[str]:
    yield from converters.dropouts(config, args, hidden_dropout=0)
    yield from mamba.MAMBA2.notices({"residual_in_fp32": False} | config, args)


NEMOTRON_H = mamba.MAMBA2.derive(
    "nemotron_h",
    "NemotronHForCausalLM",
    config_mapping={
        "mamba_expand": None,
        "mamba_head_dim": "mamba_head_dim",
        "mamba_num_heads": "mamba_num_heads",
        "mamba_state_dim": "ssm_state_size",
        "ffn_hidden_size": "intermediate_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "kv_channels": "head_dim",
        "max_position_embeddings": "max_position_embeddings",
        "attention_dropout": "attention_dropout",
    },
    fixed={
        "squared_relu": True,
        "group_query_attention": True,
        "add_bias_linear": False,
    },
    converters=(
        *(*mamba.MIXER, Converter(_from_hf, _to_hf)),
        moe_converters.optional(
            lambda config: "E" in config.hybrid_override_pattern,
            *(EXPERTS, moe_converters.SIGMOID, *moe_converters.GROUPED_SIGMOID),
        ),
        *(converters.only(x, False) for x in ("attention_bias", "mlp_bias", "mamba_proj_bias")),
        converters.only("mlp_hidden_act", "relu2"),
        converters.only("mamba_hidden_act", "silu", "swish"),
        converters.only("sliding_window", None),
    ),
    weights=_weights,
    notices=_notices,
    engine_entries=lambda _: {},
    imported_args=lambda args: {"hybrid_layer_pattern": _pattern(args), "mtp_num_layers": None},
    may_be_dense=True,
    dropped=("mtp.",),
    remote_class="modeling_nemotron_h.NemotronHForCausalLM",
)
