"""transformers' tensors under Megatron's names, without the product's tables."""

import re

import torch

OUTER = {
    "model.embed_tokens": "embedding.word_embeddings",
    "model.norm": "decoder.final_layernorm",
    "lm_head": "output_layer",
}
LAYER = {
    "input_layernorm": "input_layernorm",
    "self_attn.q_proj": "self_attention.linear_q_proj",
    "self_attn.q_a_proj": "self_attention.linear_q_down_proj",
    "self_attn.q_a_layernorm": "self_attention.q_layernorm",
    "self_attn.q_b_proj": "self_attention.linear_q_up_proj",
    "self_attn.kv_a_proj_with_mqa": "self_attention.linear_kv_down_proj",
    "self_attn.kv_a_layernorm": "self_attention.kv_layernorm",
    "self_attn.kv_b_proj": "self_attention.linear_kv_up_proj",
    "self_attn.q_norm": "self_attention.q_layernorm",
    "self_attn.k_norm": "self_attention.k_layernorm",
    "self_attn.o_proj": "self_attention.linear_proj",
    "post_attention_layernorm": "pre_mlp_layernorm",
    "mlp.gate": "mlp.router",
}
# Where a layer has all three, the first is no longer the MLP's input norm.
POST_NORMS = {
    "post_attention_layernorm": "post_attn_norm",
    "pre_feedforward_layernorm": "pre_mlp_layernorm",
    "post_feedforward_layernorm": "post_mlp_layernorm",
}
MAMBA = {
    "backbone.embeddings": "embedding.word_embeddings",
    "backbone.norm_f": "decoder.final_norm",
    "backbone": "decoder",
    "lm_head": "output_layer",
    "conv1d.": "conv1d_",
}
QUERY_GROUPS = 2  # Of every model that is renamed here.


def to_megatron(tensors):
    """Layers and experts keep their numbers. Prediction layers are `deepseek.Trainer`'s."""
    if any(name.startswith("backbone.") for name in tensors):
        pattern = re.compile("|".join(map(re.escape, MAMBA)))
        return {pattern.sub(lambda m: MAMBA[m[0]], name): x for name, x in tensors.items()}
    renamed = _weights(tensors, OUTER)
    renamed |= {n: x for n, x in tensors.items() if n.startswith("mtp.") and ".layer." not in n}
    layers = (re.match(r"model\.layers\.\d+\.|mtp\.layers\.\d+\.layer\.", x) for x in tensors)
    for theirs in dict.fromkeys(match[0] for match in layers if match):
        ours = theirs.replace("model.", "decoder.").replace(".layer.", ".mtp_model_layer.")
        layer = {n.removeprefix(theirs): x for n, x in tensors.items() if n.startswith(theirs)}
        renamed |= {ours + name: x for name, x in _layer(layer).items()}
    return renamed


def _weights(tensors, names):
    return {
        f"{new}.weight": tensors[f"{old}.weight"]
        for old, new in names.items()
        if f"{old}.weight" in tensors
    }


def _layer(theirs):
    ours, mlp = {}, "mlp"
    if "pre_feedforward_layernorm.weight" in theirs:
        ours = _weights(theirs, POST_NORMS)
        del theirs["post_attention_layernorm.weight"]
    for kind in ("weight", "bias"):
        if f"self_attn.k_proj.{kind}" in theirs:
            qkv = [theirs.pop(f"self_attn.{x}_proj.{kind}") for x in "qkv"]
            by_group = torch.cat([x.unflatten(0, (QUERY_GROUPS, -1)) for x in qkv], 1)
            ours[f"self_attention.linear_qkv.{kind}"] = by_group.flatten(0, 1)
    ours |= _weights(theirs, LAYER)
    if "mlp.gate.weight" in theirs:
        mlp = "mlp.shared_experts"
        for new, old in (("linear_fc1", "gate_up_proj"), ("linear_fc2", "down_proj")):
            for expert, weight in enumerate(theirs[f"mlp.experts.{old}"]):
                ours[f"mlp.experts.local_experts.{expert}.{new}.weight"] = weight
    if "mlp.gate.e_score_correction_bias" in theirs:
        ours["mlp.router.expert_bias"] = theirs["mlp.gate.e_score_correction_bias"]
    if f"{mlp}.up_proj.weight" in theirs:
        gate, up, down = (theirs[f"{mlp}.{x}_proj.weight"] for x in ("gate", "up", "down"))
        ours |= {
            f"{mlp}.linear_fc1.weight": torch.cat((gate, up)),
            f"{mlp}.linear_fc2.weight": down,
        }
    return ours
