"""Llama 2 and 3. Most other families are written as their difference from it."""

from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.models import converters, decoder
from mindspeed_adapter.models.family import Family, register

layer_spec = per_layer_spec(transformer_layer)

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
        converters=(*converters.USUAL, converters.biases("attention_bias")),
        weights=decoder.weights,
        ignored=(".rotary_emb.inv_freq",),
        aliases=("llama2", "llama3"),
        mindspeed_specs=("qwen3_spec", "qwen3_next_spec", "qwen2_moe_spec", "bailing_spec"),
    )
)
