"""The names of a checkpoint's weights, and those that other layers give to ours."""

import re
from typing import Any

RANK_FILE = "model_optim_rng.pt"
CHUNK = re.compile(r"model\d*")  # The key of a virtual stage's weights.

# Transformer Engine fuses a norm into the linear layer after it. `torch_dist` checkpoints spell
# the norms that way whichever layers wrote them.
SPELLINGS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
    "self_attention.in_proj.layer_norm_": "input_layernorm.",
    "mixer.in_proj.layer_norm_": "norm.",
}
# Mamba's convolution was a module in Megatron 0.12, and `torch_dist` still spells it so.
CONVOLUTION = "mixer.conv1d."
# Multi-token prediction: Megatron's stored name of its layer, and where MindSpeed-LLM keeps the
# last norm of each depth and of the model.
MOVED = {
    r"^(mtp\.layers\.\d+)\.transformer_layer\.": r"\1.mtp_model_layer.",
    r"^mtp\.final_layernorms\.(\d+)\.": r"mtp.layers.\1.final_layernorm.",
    r"^final_layernorm\.": "decoder.final_layernorm.",
    # MindSpeed-LLM's LoRA is PEFT's.
    r"\.base_layer\.": ".",
    r"\.(lora_[AB])\.default\.weight$": r".\1",
}

# Of the argument `lora_base`, by which an export finds a LoRA run's frozen weights.
LORA_BASE_VERSION = 1


def local_name(key: str) -> str:
    """The name of a checkpoint's tensor in Megatron's local layers, and so in ours."""
    for theirs, ours in SPELLINGS.items():
        key = key.replace(theirs, ours)
    key = key.replace(CONVOLUTION, "mixer.conv1d_")
    for theirs, ours in MOVED.items():
        key = re.sub(theirs, ours, key)
    return key


def chunk_keys(count: int) -> list[str]:
    """Where a rank's `count` virtual stages are stored."""
    return ["model"] if count == 1 else [f"model{index}" for index in range(count)]


def weight_names(state: dict[str, Any]) -> list[str]:
    """Those in all the virtual stages of a rank's file."""
    return [key for chunk in filter(CHUNK.fullmatch, state) for key in state[chunk]]


def is_optimizer(key: str) -> bool:
    return key.startswith(("optimizer.", "chained_"))


def is_adapter(key: str) -> bool:
    return ".lora_" in key


def is_extra_state(key: str) -> bool:
    """Whether this is Transformer Engine's FP8 record, or a layer's placeholder for one."""
    return "_extra_state" in key
