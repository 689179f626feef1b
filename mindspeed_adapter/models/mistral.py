"""Mistral and Mixtral."""

from functools import partial

from mindspeed_adapter.models import converters, decoder, moe_converters
from mindspeed_adapter.models.llama import LLAMA

experts = partial(decoder.experts, block="block_sparse_moe", names=("w1", "w3", "w2"))

MISTRAL = LLAMA.derive(
    "mistral",
    "MistralForCausalLM",
    converters=(*converters.USUAL, converters.WINDOW, converters.only("layer_types", None)),
    aliases=("llama2", "magistral"),
)
MIXTRAL = LLAMA.derive(
    "mixtral",
    "MixtralForCausalLM",
    config_mapping={
        "ffn_hidden_size": None,
        "num_experts": "num_local_experts",
        "moe_ffn_hidden_size": "intermediate_size",
        "moe_router_topk": "num_experts_per_tok",
    },
    converters=(
        *converters.USUAL,
        converters.WINDOW,
        moe_converters.NORMALISED_SOFTMAX,
        converters.only("router_jitter_noise", 0.0),
    ),
    weights=partial(decoder.weights, experts=experts),
)
