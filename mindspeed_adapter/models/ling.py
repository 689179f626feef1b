"""Ling 2 and Ring 2: GLM-4.5's kind of layer, under other names. transformers lacks them."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from mindspeed_adapter.models import converters, decoder, glm, moe_converters

NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "o_proj": "dense",
    "q_norm": "query_layernorm",
    "k_norm": "key_layernorm",
    "e_score_correction_bias": "expert_bias",
    "shared_head.norm": "final_layernorm",
}


def _weights(args: Namespace) -> decoder.Weights:
    # An adapter stacks the experts as transformers does, and Ling's own code keeps them apart.
    weights = (
        replace(x, copies=(), peft_adapts=".experts." not in x.name) for x in decoder.weights(args)
    )
    return decoder.renamed(decoder.fused(weights, q_proj="query_key_value"), NAMES)


LING = glm.GLM4_MOE.derive(
    "bailing_moe",
    "BailingMoeV2ForCausalLM",
    config_mapping={"num_experts": "num_experts", "add_qkv_bias": "use_qkv_bias"},
    converters=(
        *(*converters.PARTIAL, moe_converters.layers("num_shared_experts")),
        *moe_converters.GROUPED_SIGMOID,
        *(converters.only(x, False) for x in ("use_bias", "norm_head", "norm_softmax")),
        *(converters.only(x, True) for x in ("moe_router_enable_expert_bias", "use_rmsnorm")),
        converters.only("score_function", "sigmoid"),
    ),
    weights=_weights,
    notices=partial(converters.dropouts, embedding_dropout=0, output_dropout=0),
    engine_entries=lambda _: {"router_dtype": "fp32"},
    assumed={
        **{"use_qkv_bias": False, "use_qk_norm": True, "norm_topk_prob": True},
        **{"rope_theta": 600000.0, "head_dim": 128, "routed_scaling_factor": 1.0},
    },
    remote_class="modeling_bailing_moe_v2.BailingMoeV2ForCausalLM",
    aliases=("bailing_mini",),
)
