"""The names that other layers give to the weights of ours."""

# Transformer Engine fuses a norm into the linear layer after it. `torch_dist` checkpoints spell
# the norms that way whichever layers wrote them.
SPELLINGS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


def local_name(key: str) -> str:
    """The name of a checkpoint's tensor in Megatron's local layers, and so in ours."""
    for theirs, ours in SPELLINGS.items():
        key = key.replace(theirs, ours)
    return key


def is_extra_state(key: str) -> bool:
    """Whether this is Transformer Engine's FP8 record, or a layer's placeholder for one."""
    return "_extra_state" in key
