"""transformers' tensors under Megatron's names, without the product's tables."""

import functools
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
    "mlp.router": "mlp.router",
    "linear_attn.conv1d": "self_attention.conv1d",
    "linear_attn.norm": "self_attention.norm",
    "linear_attn.out_proj": "self_attention.out_proj",
}
# Where a layer has all three, the first is no longer the MLP's input norm.
POST_NORMS = {
    "post_attention_layernorm": "post_attn_norm",
    "pre_feedforward_layernorm": "pre_mlp_layernorm",
    "post_feedforward_layernorm": "post_mlp_layernorm",
}
OTHERS = {
    "self_attn.sinks": "self_attention.core_attention.softmax_offset",
    "self_attn.o_proj.bias": "self_attention.linear_proj.bias",
    "mlp.router.bias": "mlp.router.bias",
    "mlp.shared_expert_gate.weight": "mlp.shared_experts.gate_weight",
    "linear_attn.dt_bias": "self_attention.dt_bias",
    "linear_attn.A_log": "self_attention.A_log",
}
V4 = {
    r"(attn|ffn)_hc": r"hc_\1",
    r"compressor\.indexer\.q_b_proj": "indexer.linear_wq_b",
    r"compressor\.indexer\.scorer\.": "indexer.linear_",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.(kv|gate)_proj": r"compressor.linear_w\1",
    r"compressor\.kv_norm": "compressor.norm",
    "position_bias": "ape",
    "q_a_proj": "linear_q_down_proj",
    "q_b_proj": "linear_q_up_proj",
    "q_a_norm": "q_norm",
    "kv_proj": "linear_kv_proj",
    "o_a_proj.weight": "linear_o_group_proj",
    "o_b_proj": "linear_proj",
    "sinks": "attn_sink",
    "self_attn": "self_attention",
}
MAMBA = {
    "backbone.embeddings": "embedding.word_embeddings",
    "backbone.norm_f": "decoder.final_norm",
    "backbone": "decoder",
    "lm_head": "output_layer",
    "conv1d.": "conv1d_",
}
QUERY_GROUPS = DELTA_KEY_HEADS = 2  # Of every model that is renamed here.


def to_megatron(tensors):
    """Layers and experts keep their numbers. Prediction layers are `deepseek.Trainer`'s."""
    if any(name.startswith("backbone.") for name in tensors):
        pattern = re.compile("|".join(map(re.escape, MAMBA)))
        return {pattern.sub(lambda m: MAMBA[m[0]], name): x for name, x in tensors.items()}
    renamed = _weights(tensors, OUTER)
    head = "model.hc_head.hc_"
    renamed |= {
        n.replace(head, "decoder.final_layernorm.hc_head."): x
        for n, x in tensors.items()
        if head in n
    }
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


def _delta_projection(theirs):
    own = {n.split(".")[1][8:]: x for n, x in theirs.items() if n.startswith("linear_attn.in_proj")}
    if "qkv" in own:
        return torch.cat([own[name] for name in ("qkv", "z", "b", "a")])
    qkvz, ba = (own[name].unflatten(0, (DELTA_KEY_HEADS, -1)) for name in ("qkvz", "ba"))
    value = theirs["linear_attn.out_proj.weight"].shape[1] // DELTA_KEY_HEADS
    key = qkvz.shape[1] // 2 - value
    parts = (*qkvz.split((key, key, value, value), 1), *ba.chunk(2, 1))
    return torch.cat([x.flatten(0, 1) for x in parts])


def _layer(theirs):
    ours, mlp = {}, "mlp"
    theirs = {name.replace("shared_expert.", "shared_experts."): x for name, x in theirs.items()}
    is_v4 = "attn_hc.fn" in theirs
    for name in list(theirs):
        if is_v4 and re.match("self_attn|.*_hc", name):
            ours[functools.reduce(lambda x, pair: re.sub(*pair, x), V4.items(), name)] = theirs.pop(
                name
            )
        elif name.startswith("self_attn.indexer."):
            own = re.sub(r"^w", "linear_w", name.removeprefix("self_attn.indexer."))
            ours[f"self_attention.core_attention.indexer.{own}"] = theirs[name]
    if "pre_feedforward_layernorm.weight" in theirs:
        ours = _weights(theirs, POST_NORMS)
        del theirs["post_attention_layernorm.weight"]
    for kind in ("weight", "bias"):
        if f"self_attn.k_proj.{kind}" in theirs:
            qkv = [theirs.pop(f"self_attn.{x}_proj.{kind}") for x in "qkv"]
            if (
                "self_attn.q_norm.weight" in theirs
                and len(qkv[0]) > theirs["self_attn.o_proj.weight"].shape[1]
            ):
                heads = qkv[0].unflatten(0, (-1, 2, len(theirs["self_attn.q_norm.weight"])))
                qkv[:1] = [x.flatten(0, 1) for x in heads.unbind(1)]  # Queries, and gates.
            by_group = torch.cat([x.unflatten(0, (QUERY_GROUPS, -1)) for x in qkv], 1)
            ours[f"self_attention.linear_qkv.{kind}"] = by_group.flatten(0, 1)
    ours |= _weights(theirs, LAYER)
    ours |= {new: theirs[old] for old, new in OTHERS.items() if old in theirs}
    if "linear_attn.A_log" in theirs:
        ours["self_attention.in_proj.weight"] = _delta_projection(theirs)
    if "mlp.router.weight" in theirs:
        for ending, kind in (("", "weight"), ("_bias", "bias")):
            pairs = zip(
                *(theirs[f"mlp.experts.{x}_proj{ending}"] for x in ("gate_up", "down")), strict=True
            )
            for expert, (first, second) in enumerate(pairs):
                name = f"mlp.experts.local_experts.{expert}.linear_fc"
                ours[f"{name}1.{kind}"] = torch.cat((first.t()[::2], first.t()[1::2]))
                ours[f"{name}2.{kind}"] = second.t()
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
