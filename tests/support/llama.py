"""A small Llama in transformers, and its tensors under Megatron's names."""

import functools

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support import parity

LAYERS, HIDDEN, HEADS, GROUPS, MLP, VOCAB = 4, 48, 4, 2, 88, 108
LENGTH = 70  # Longer than one attention block, and no multiple of it or of a loss chunk.

FLAGS = f"""
    --num-layers {LAYERS} --hidden-size {HIDDEN} --ffn-hidden-size {MLP}
    --num-attention-heads {HEADS} --group-query-attention --num-query-groups {GROUPS}
    --normalization RMSNorm --norm-epsilon 1e-6 --swiglu --disable-bias-linear
    --position-embedding-type rope --rotary-base 500 --max-position-embeddings 128
"""
SPEC = "--spec mindspeed_adapter.specs.llama_spec layer_spec"
# Each differs from its default, and between them they touch all three bands of frequencies.
SCALING = {
    "factor": 5.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 6.0,
    "original_max_position_embeddings": 96,
}
SCALING_FLAGS = """
    --rope-scaling-type llama3 --rope-scaling-factor 5 --low-freq-factor 1.5 --high-freq-factor 6
    --original-max-position-embeddings 96
"""


def to_megatron(tensors):
    renamed = {
        "embedding.word_embeddings.weight": tensors["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": tensors["model.norm.weight"],
    }
    if "lm_head.weight" in tensors:
        renamed["output_layer.weight"] = tensors["lm_head.weight"]
    for index in range(LAYERS):

        def take(name, index=index):
            return tensors[f"model.layers.{index}.{name}.weight"]

        qkv = [take(f"self_attn.{x}_proj").view(GROUPS, -1, HIDDEN) for x in "qkv"]
        layer = {
            "input_layernorm": take("input_layernorm"),
            "self_attention.linear_qkv": torch.cat(qkv, 1).flatten(0, 1),
            "self_attention.linear_proj": take("self_attn.o_proj"),
            "pre_mlp_layernorm": take("post_attention_layernorm"),
            "mlp.linear_fc1": torch.cat((take("mlp.gate_proj"), take("mlp.up_proj"))),
            "mlp.linear_fc2": take("mlp.down_proj"),
        }
        renamed |= {f"decoder.layers.{index}.{name}.weight": x for name, x in layer.items()}
    return renamed


def build(tied=False, scaled=False):
    rope = {"rope_type": "llama3", **SCALING} if scaled else {"rope_type": "default"}
    config = LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        vocab_size=VOCAB,
        rms_norm_eps=1e-6,
        max_position_embeddings=128,
        rope_parameters={"rope_theta": 500.0, **rope},
        tie_word_embeddings=tied,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config)


@functools.cache
def reference(tied=False, scaled=False):
    flags = FLAGS + ("" if tied else " --untie-embeddings-and-output-weights")
    return parity.reference(build(tied, scaled), to_megatron, flags, LENGTH)
