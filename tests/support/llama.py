"""A small Llama in transformers, and the flags of the same model."""

import functools

from transformers import LlamaConfig, LlamaForCausalLM

from tests.support import parity
from tests.support.names import to_megatron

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
def reference(tied=False, scaled=False, length=LENGTH):
    flags = FLAGS + ("" if tied else " --untie-embeddings-and-output-weights")
    return parity.reference(build(tied, scaled), to_megatron, flags, length)
