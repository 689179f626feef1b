"""GLM-4, and GLM-4-0414 and GLM-Z1, which have Gemma 2's layer."""

from functools import partial

from mindspeed_adapter.models import converters, decoder, gemma2
from mindspeed_adapter.models.llama import LLAMA

NORMS = ("post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm")


def _weights(mlp: decoder.Part) -> decoder.Part:
    return lambda args: decoder.fused(decoder.weights(args, mlp=mlp), gate_proj="gate_up_proj")


GLM = LLAMA.derive(
    "glm",
    "GlmForCausalLM",
    config_mapping={"add_qkv_bias": "attention_bias"},
    fixed={"rotary_interleaved": True},
    converters=converters.PARTIAL,
    weights=_weights(decoder.mlp),
)
GLM4 = GLM.derive(
    "glm4",
    "Glm4ForCausalLM",
    spec=gemma2.__name__,
    weights=_weights(partial(gemma2.normed_mlp, *NORMS)),
    aliases=("glm4_9b",),
)
