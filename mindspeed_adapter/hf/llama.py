"""The tables of Llama 2 and 3, and of the families that share its layer: Mistral, Qwen2, Qwen3."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mindspeed_adapter.hf import options
from mindspeed_adapter.hf.table import Family, Option, Weight, in_layer, vocabulary


def weights(s: Namespace) -> Iterator[Weight]:
    embedding, *output = vocabulary(s, "model.embed_tokens.weight")
    yield embedding
    for layer in range(s.num_layers):
        yield from in_layer(s, layer, [*attention(s), *mlp(s)])
    yield Weight("decoder.final_layernorm.weight", {"model.norm.weight": (s.hidden_size,)})
    yield from output


def attention(s: Namespace) -> Iterator[Weight]:
    hidden, head, groups = s.hidden_size, s.kv_channels, s.num_query_groups
    q, kv = s.num_attention_heads * head, groups * head
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    name = "self_attention.linear_qkv"
    yield Weight(f"{name}.layer_norm_weight", {"input_layernorm.weight": (hidden,)})
    yield from linear(name, qkv, hidden, s.add_qkv_bias, cut=0, groups=groups)
    out = {"self_attn.o_proj": hidden}
    yield from linear("self_attention.linear_proj", out, q, s.add_bias_linear, cut=1)
    for x in "qk" if s.qk_layernorm else "":
        norm = {f"self_attn.{x}_norm.weight": (head,)}
        yield Weight(f"self_attention.{x}_layernorm.weight", norm)


def mlp(s: Namespace) -> Iterator[Weight]:
    hidden, ffn, bias = s.hidden_size, s.ffn_hidden_size, s.add_bias_linear
    gate_and_up = {"mlp.gate_proj": ffn, "mlp.up_proj": ffn}
    yield Weight("mlp.linear_fc1.layer_norm_weight", {"post_attention_layernorm.weight": (hidden,)})
    yield from linear("mlp.linear_fc1", gate_and_up, hidden, bias, cut=0, blocks=(ffn, ffn))
    yield from linear("mlp.linear_fc2", {"mlp.down_proj": hidden}, ffn, bias, cut=1)


def linear(
    name: str, outputs: dict[str, int], inputs: int, has_bias: bool, cut: int, **joining: Any
) -> Iterator[Weight]:
    matrices = {f"{part}.weight": (rows, inputs) for part, rows in outputs.items()}
    yield Weight(f"{name}.weight", matrices, cut, **joining)
    if has_bias:
        vectors = {f"{part}.bias": (rows,) for part, rows in outputs.items()}
        yield Weight(f"{name}.bias", vectors, 0 if cut == 0 else None, **joining)


def _bias_settings(config: Any) -> dict[str, Any]:
    # Megatron has one switch for the biases of the attention output and of the MLP.
    has_bias = config.attention_bias
    options.require(f"With attention_bias {has_bias}, mlp_bias", config.mlp_bias, has_bias)
    return {"add_bias_linear": has_bias, "add_qkv_bias": has_bias}


BIASES = Option(
    _bias_settings, lambda s: dict.fromkeys(("attention_bias", "mlp_bias"), s.add_bias_linear)
)
SHARED = (options.ROPE, options.HEAD_SIZE, options.TIED, options.SILU)

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    aliases=("llama2", "llama3"),
    copied={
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
        "rotary_percent": 1.0,
        # Each of these changes what the model computes, though most leave its tensors alone.
        **dict.fromkeys(
            (
                "activation_func_clamp_value",
                "experimental_attention_variant",
                "glu_linear_offset",
                "heterogeneous_layers_config_path",
                "hybrid_layer_pattern",
                "mtp_num_layers",
                "no_rope_freq",
                "num_experts",
                "softmax_scale",
            )
        ),
        **dict.fromkeys(
            (
                "apply_residual_connection_post_layernorm",
                "attention_output_gate",
                "is_hybrid_model",
                "layernorm_zero_centered_gamma",
                "multi_latent_attention",
                "qk_l2_norm",
                "qk_layernorm",
                "quick_geglu",
                "rotary_interleaved",
                "squared_relu",
                "use_mup",
            ),
            False,
        ),
        "softmax_type": "vanilla",
    },
    options=(*SHARED, BIASES, options.NO_WINDOW),
    weights=weights,
    ignored=(".rotary_emb.inv_freq",),
)
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    aliases=("llama2", "magistral"),
    fixed={**LLAMA.fixed, "add_bias_linear": False, "add_qkv_bias": False},
    options=(*SHARED, options.WINDOW, options.only("layer_types", None)),
)
QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    aliases=("llama2", "qwen25"),
    fixed={**MISTRAL.fixed, "add_qkv_bias": True},
    options=(*SHARED, options.LAYER_WINDOWS),
)
QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    aliases=(),
    fixed={**MISTRAL.fixed, "qk_layernorm": True},
    options=(*SHARED, options.LAYER_WINDOWS, options.only("attention_bias", False)),
)
