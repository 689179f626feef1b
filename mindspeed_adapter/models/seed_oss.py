"""Seed-OSS: Qwen2's layer, with a switch for each bias."""

from functools import partial

from mindspeed_adapter.models import converters
from mindspeed_adapter.models.llama import LLAMA

SEED_OSS = LLAMA.derive(
    "seed_oss",
    "SeedOssForCausalLM",
    config_mapping={"add_qkv_bias": "attention_bias"},
    converters=(*converters.USUAL, converters.biases("attention_out_bias")),
    notices=partial(converters.dropouts, residual_dropout=0.1),
    aliases=("seed-oss",),
)
