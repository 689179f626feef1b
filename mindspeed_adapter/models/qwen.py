"""Qwen2, Qwen3 and Qwen3-MoE."""

from argparse import Namespace
from typing import Any

from mindspeed_adapter.models import converters, moe_converters
from mindspeed_adapter.models.describe import layer_pattern
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.llama import LLAMA


def _layers_from_hf(config: Any) -> dict[str, Any]:
    kinds = [
        layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
        for layer in range(config.num_hidden_layers)
    ]
    return {"moe_layer_freq": layer_pattern(kinds)}


def _layers_to_hf(args: Namespace) -> dict[str, Any]:
    dense = [layer for layer, kind in enumerate(moe_converters.layer_kinds(args)) if not kind]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


SWITCH = Converter(lambda _: {}, lambda args: {"use_sliding_window": bool(args.window_size)})
FIRST_WINDOW = Converter(
    lambda _: {}, lambda args: {"max_window_layers": [*converters.windowed(args), 1].index(1)}
)
DENSE = (*converters.USUAL, converters.LAYER_WINDOWS, SWITCH, FIRST_WINDOW)
SPARSE = (moe_converters.SOFTMAX, Converter(_layers_from_hf, _layers_to_hf))
NO_BIAS = converters.only("attention_bias", False)

QWEN2 = LLAMA.derive(
    "qwen2",
    "Qwen2ForCausalLM",
    fixed={"add_qkv_bias": True},
    converters=DENSE,
    aliases=("llama2", "qwen25"),
)
QWEN3 = LLAMA.derive(
    "qwen3", "Qwen3ForCausalLM", fixed={"qk_layernorm": True}, converters=(*DENSE, NO_BIAS)
)
QWEN3_MOE = QWEN3.derive(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    config_mapping={"num_experts": "num_experts", **moe_converters.SIZES},
    converters=(*(*converters.USUAL, converters.WINDOW, SWITCH, NO_BIAS), *SPARSE),
    aliases=("qwen3-moe", "qwen3-moe-moe"),  # Some scripts misspell it.
)
