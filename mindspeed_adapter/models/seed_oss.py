"""Seed-OSS: Qwen2's layer, with a switch for each bias."""

from argparse import Namespace
from functools import partial
from typing import Any

from mindspeed_adapter.models import converters
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.llama import LLAMA


def _biases_from_hf(config: Any) -> dict[str, Any]:
    # Megatron's one switch for the other two also turns on Q's, K's and V's.
    converters.require(
        "With its mlp_bias, attention_out_bias", config.attention_out_bias, config.mlp_bias
    )
    if config.mlp_bias:
        converters.require("With mlp_bias, attention_bias", config.attention_bias, True)
    return {"add_bias_linear": config.mlp_bias}


def _biases_to_hf(args: Namespace) -> dict[str, Any]:
    return dict.fromkeys(("attention_out_bias", "mlp_bias"), args.add_bias_linear)


SEED_OSS = LLAMA.derive(
    "seed_oss",
    "SeedOssForCausalLM",
    config_mapping={"add_qkv_bias": "attention_bias"},
    converters=(*converters.USUAL, Converter(_biases_from_hf, _biases_to_hf)),
    notices=partial(converters.dropouts, residual_dropout=0.1),
    aliases=("seed-oss",),
)
