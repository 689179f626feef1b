"""A small Qwen3-MoE in transformers, and its tensors under Megatron's names."""

import functools

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.support import parity

LAYERS, HIDDEN, HEADS, GROUPS, WIDTH, VOCAB, LENGTH = 2, 32, 4, 2, 12, 60, 22
EXPERTS, TOP_K, EXPERT_MLP = 8, 3, 20

FLAGS = f"""
    --num-layers {LAYERS} --hidden-size {HIDDEN} --ffn-hidden-size 48 --kv-channels {WIDTH}
    --num-attention-heads {HEADS} --group-query-attention --num-query-groups {GROUPS} --qk-layernorm
    --normalization RMSNorm --norm-epsilon 1e-6 --swiglu --disable-bias-linear
    --position-embedding-type rope --rotary-base 500 --max-position-embeddings 128
    --untie-embeddings-and-output-weights --num-experts {EXPERTS} --moe-router-topk {TOP_K}
    --moe-ffn-hidden-size {EXPERT_MLP} --moe-router-load-balancing-type none
    --moe-token-dispatcher-type alltoall
"""


def outer_tensors(tensors):
    """Those outside the layers."""
    return {
        "embedding.word_embeddings.weight": tensors["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": tensors["model.norm.weight"],
        "output_layer.weight": tensors["lm_head.weight"],
    }


def routed_tensors(tensors, mlp):
    """The router and the routed experts under the prefix `mlp`, named from their layer."""
    renamed = {"mlp.router.weight": tensors[f"{mlp}.gate.weight"]}
    for ours, theirs in (("linear_fc1", "gate_up_proj"), ("linear_fc2", "down_proj")):
        for expert, weight in enumerate(tensors[f"{mlp}.experts.{theirs}"]):
            renamed[f"mlp.experts.local_experts.{expert}.{ours}.weight"] = weight
    return renamed


def to_megatron(tensors):
    renamed = outer_tensors(tensors)
    for index in range(LAYERS):

        def take(name, index=index):
            return tensors[f"model.layers.{index}.{name}.weight"]

        qkv = [take(f"self_attn.{x}_proj").view(GROUPS, -1, HIDDEN) for x in "qkv"]
        layer = routed_tensors(tensors, f"model.layers.{index}.mlp") | {
            "input_layernorm.weight": take("input_layernorm"),
            "self_attention.linear_qkv.weight": torch.cat(qkv, 1).flatten(0, 1),
            "self_attention.q_layernorm.weight": take("self_attn.q_norm"),
            "self_attention.k_layernorm.weight": take("self_attn.k_norm"),
            "self_attention.linear_proj.weight": take("self_attn.o_proj"),
            "pre_mlp_layernorm.weight": take("post_attention_layernorm"),
        }
        renamed |= {f"decoder.layers.{index}.{name}": x for name, x in layer.items()}
    return renamed


@functools.cache
def reference():
    config = Qwen3MoeConfig(
        num_hidden_layers=LAYERS,
        hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        head_dim=WIDTH,
        vocab_size=VOCAB,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=EXPERT_MLP,
        norm_topk_prob=True,
        rms_norm_eps=1e-6,
        max_position_embeddings=128,
        rope_parameters={"rope_theta": 500.0, "rope_type": "default"},
        attn_implementation="eager",
        experts_implementation="eager",
    )
    return parity.reference(Qwen3MoeForCausalLM(config), to_megatron, FLAGS, LENGTH)
