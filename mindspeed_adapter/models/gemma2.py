"""Gemma 2: `--spec mindspeed_adapter.models.gemma2 layer_spec`."""

from argparse import Namespace
from functools import partial
from typing import Any

from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.post_norm import PostNormLayer
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.models import converters, decoder
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.llama import LLAMA

# Either may be null, for no cap.
CAPS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "output_logit_softcapping": "final_logit_softcapping",
}
NORMS = ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")

layer_spec = per_layer_spec(partial(transformer_layer, module=PostNormLayer))


def normed_mlp(after_attention: str, before: str, after: str, args: Namespace) -> decoder.Weights:
    """Takes Hugging Face's names of the three norms around it."""
    yield decoder.norm("post_attn_norm.weight", after_attention, args.hidden_size)
    yield from decoder.mlp(args, hf_norm=before)
    yield decoder.norm("post_mlp_layernorm.weight", after, args.hidden_size)


def _scalar_to_hf(args: Namespace) -> dict[str, Any]:
    """The flag is a float, and transformers takes only an int."""
    return {"query_pre_attn_scalar": converters.int_if_exact(args.query_pre_attn_scalar or 0)}


def _uncounted_flops(args: Namespace) -> int:
    """Megatron counts an MLP's gate only under SwiGLU."""
    return 2 * args.hidden_size * args.ffn_hidden_size * args.num_layers * args.gelu_tanh


SHARED = (
    *(converters.HEAD_SIZE, converters.TIED, converters.LAYER_WINDOWS),
    converters.nullable(CAPS),
    Converter(lambda _: {}, _scalar_to_hf),
    converters.only("hidden_activation", "gelu_pytorch_tanh"),
    converters.only("attention_bias", False),
    converters.only("use_bidirectional_attention", None, False),
)
GEMMA2 = LLAMA.derive(
    "gemma2",
    "Gemma2ForCausalLM",
    spec=__name__,
    config_mapping={"query_pre_attn_scalar": "query_pre_attn_scalar"},
    fixed={
        "swiglu": False,
        "gelu_tanh": True,
        "input_embeds_norm": True,
        "layernorm_zero_centered_gamma": True,
    },
    converters=(converters.ROPE, *SHARED),
    weights=partial(decoder.weights, mlp=partial(normed_mlp, *NORMS)),
    uncounted_flops=_uncounted_flops,
    mindspeed_specs=("gemma2_spec",),
)
