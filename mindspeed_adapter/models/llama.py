"""Llama 2 and 3. Most other families are written as their difference from it."""

from argparse import Namespace
from typing import Any

from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.models import converters, decoder
from mindspeed_adapter.models.family import Converter, Family, register

layer_spec = per_layer_spec(transformer_layer)


def _biases_from_hf(config: Any) -> dict[str, Any]:
    # Megatron has one switch for the biases of the attention output and of the MLP.
    has_bias = config.attention_bias
    converters.require(f"With attention_bias {has_bias}, mlp_bias", config.mlp_bias, has_bias)
    return {"add_bias_linear": has_bias, "add_qkv_bias": has_bias}


def _biases_to_hf(args: Namespace) -> dict[str, Any]:
    return dict.fromkeys(("attention_bias", "mlp_bias"), args.add_bias_linear)


LLAMA = register(
    Family(
        model_type="llama",
        architecture="LlamaForCausalLM",
        spec="mindspeed_adapter.specs.llama_spec",
        config_mapping={
            "num_layers": "num_hidden_layers",
            "hidden_size": "hidden_size",
            "ffn_hidden_size": "intermediate_size",
            "num_attention_heads": "num_attention_heads",
            "num_query_groups": "num_key_value_heads",
            "vocab_size": "vocab_size",
            "max_position_embeddings": "max_position_embeddings",
            "layernorm_epsilon": "rms_norm_eps",
            "attention_dropout": "attention_dropout",
        },
        fixed={
            "normalization": "RMSNorm",
            "swiglu": True,
            "position_embedding_type": "rope",
            "group_query_attention": True,
            "add_bias_linear": False,
        },
        converters=(*converters.USUAL, Converter(_biases_from_hf, _biases_to_hf)),
        weights=decoder.weights,
        ignored=(".rotary_emb.inv_freq",),
        aliases=("llama2", "llama3"),
        mindspeed_specs=("qwen3_spec", "qwen3_next_spec", "qwen2_moe_spec", "bailing_spec"),
    )
)
