"""Qwen3-Next and Qwen3.5: gated delta nets between layers of gated attention."""

import re
from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any

from mindspeed_adapter.models import converters, decoder, moe_converters, qwen, qwen2_moe
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.weights import View, WeightMapping, runs, sectioned

KINDS = ("full_attention", "linear_attention")
PREDICTION = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}
# The tensors that hold `in_proj`'s sections.
FLAT = {"qkv": ("query", "key", "value"), "z": ("z",), "b": ("beta",), "a": ("alpha",)}
BY_KEY_HEAD = {"qkvz": ("query", "key", "value", "z"), "ba": ("beta", "alpha")}


def _mixer(tensors: dict[str, tuple[str, ...]], args: Namespace) -> decoder.Weights:
    if args.layer is None or not (args.linear_attention_freq or {args.layer: 0})[args.layer]:
        yield from decoder.attention(args)
        return
    hidden = args.hidden_size
    heads, key_heads = args.linear_num_value_heads, args.linear_num_key_heads
    keys, values = key_heads * args.linear_key_head_dim, heads * args.linear_value_head_dim
    convolved = {"query": keys, "key": keys, "value": values}
    rows = convolved | {"z": values, "beta": heads, "alpha": heads}
    views: dict[str, View] = {}
    for name, held in tensors.items():
        groups = key_heads if tensors is BY_KEY_HEAD else 1
        views |= runs(f"in_proj_{name}.weight", {x: rows[x] for x in held}, groups, hidden)

    shapes = {name: (count, hidden) for name, count in rows.items()}
    filters = (sum(convolved.values()), 1, args.linear_conv_kernel_dim)
    yield decoder.norm("self_attention.in_proj.layer_norm_weight", "input_layernorm", hidden)
    for weight in (
        sectioned("in_proj.weight", shapes, rows, views=views),
        sectioned("conv1d.weight", {"conv1d.weight": filters}, convolved),
        *(WeightMapping(name, {name: (heads,)}, 0) for name in ("dt_bias", "A_log")),
        decoder.norm("norm.weight", "norm", args.linear_value_head_dim),
        *decoder.linear("out_proj", {"out_proj": hidden}, values, False, 1),
    ):
        yield weight.within("self_attention", "linear_attn")


def _weights(tensors: dict, prefix: str, args: Namespace) -> decoder.Weights:
    def in_prediction_layer(name: str) -> str:
        own = re.sub(r"^model\.layers\.\d+\.", "", name)
        module, _, kind = own.rpartition(".")
        return f"mtp.{PREDICTION[module]}.{kind}" if module in PREDICTION else f"mtp.layers.0.{own}"

    for weight in decoder.weights(args, partial(_mixer, tensors), experts=qwen2_moe.experts):
        is_prediction = weight.name.startswith("mtp.")
        rename = in_prediction_layer if is_prediction else partial(re.sub, r"^model\.", prefix)
        yield replace(weight, copies=()).renamed(rename)


def _kinds_from_hf(config: Any) -> dict[str, Any]:
    pattern = converters.layer_types(config, *KINDS)
    return {"linear_attention_freq": pattern if any(pattern) else None}


def _kinds_to_hf(args: Namespace) -> dict[str, Any]:
    return {"layer_types": [KINDS[x] for x in args.linear_attention_freq or [0] * args.num_layers]}


def _prediction(entry: str, default: int) -> Converter:
    def from_hf(config: Any) -> dict[str, Any]:
        converters.require(entry, count := getattr(config, entry, default), 0, 1)
        return {"mtp_num_layers": count or None}

    return Converter(from_hf, lambda args: {entry: args.mtp_num_layers or 0})


SHARED = (*converters.PARTIAL, qwen.NO_BIAS, Converter(_kinds_from_hf, _kinds_to_hf))
NEWER = (
    *SHARED,
    _prediction("mtp_num_hidden_layers", 0),
    converters.only("attn_output_gate", True),
)
SIZES = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")

QWEN3_5 = qwen.QWEN3.derive(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    config_mapping={f"linear_{name}": f"linear_{name}" for name in SIZES},
    fixed={"attention_output_gate": True, "layernorm_zero_centered_gamma": True},
    converters=NEWER,
    weights=partial(_weights, FLAT, "model."),
)
QWEN3_5_MOE = QWEN3_5.derive(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    config_mapping=qwen2_moe.EXPERTS | {"ffn_hidden_size": None},
    fixed={"moe_shared_expert_gate": True},
    converters=(*NEWER, moe_converters.NORMALISED_SOFTMAX),
)
QWEN3_NEXT = QWEN3_5.derive(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    # The published folders have a prediction layer, and their configs do not say so.
    converters=(
        *(*SHARED, _prediction("num_nextn_predict_layers", 1)),
        moe_converters.optional(
            lambda config: config.num_experts,
            *(qwen2_moe.EXPERTS, {"moe_shared_expert_gate": True}, *qwen.SPARSE),
        ),
    ),
    may_be_dense=True,
    weights=partial(_weights, BY_KEY_HEAD, "model."),
    aliases=("qwen3-next",),
)
for _text in (QWEN3_5, QWEN3_5_MOE):  # As they are published, with a vision tower.
    _text.derive(
        _text.model_type.removesuffix("_text"),
        _text.architecture.replace("CausalLM", "ConditionalGeneration"),
        weights=partial(_weights, FLAT, "model.language_model."),
        carried=("model.visual.",),
    )
