"""LongCat-Flash: `--spec mindspeed_adapter.models.longcat layer_spec`."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.layers.shortcut import ShortcutLayer
from mindspeed_adapter.models import converters, decoder, deepseek, moe_converters
from mindspeed_adapter.models.family import Converter

layer_spec = per_layer_spec(partial(transformer_layer, module=ShortcutLayer))


def _check(args: Namespace) -> Iterator[str]:
    if not (args.multi_latent_attention and args.num_experts):
        yield "LongCat's spec needs --multi-latent-attention and --num-experts. Add them."
    if (args.num_zero_experts or 0) < 0:
        yield "--num-zero-experts must be 0 or more."
    unread = {
        "--moe-layer-freq or --first-k-dense-replace": args.moe_layer_freq != 1,
        "--mtp-num-layers": args.mtp_num_layers,
        "sparse or linear attention": args.enable_dsa_indexer
        or args.kv_compress
        or args.linear_attention_freq,
        "--moe-router-num-groups": args.num_zero_experts and args.moe_router_group_topk,
        "--moe-expert-capacity-factor": args.num_zero_experts and args.moe_expert_capacity_factor,
    }
    yield from (f"LongCat's layers take no {x}. Remove it." for x in filter(unread.get, unread))


def _half(number: int, weights: decoder.Weights) -> decoder.Weights:
    """Hugging Face has two of each of these in a list."""
    names = {x: f"{x}.{number}" for x in ("self_attn", "input_layernorm", decoder.MLP_NORM)}
    return decoder.renamed(weights, names | {"mlp.": f"mlps.{number}."})


def _attention(args: Namespace) -> decoder.Weights:
    yield from _half(0, deepseek.attention(args))
    yield from _half(0, decoder.glu("dense_mlp", "mlp", args.hidden_size, args.ffn_hidden_size))
    for part in (deepseek.attention, decoder.mlp):
        yield from (weight.within("second") for weight in _half(1, part(args)))


def _experts(args: Namespace) -> decoder.Weights:
    names = {"gate.weight": "router.classifier.weight", "gate.e_": "router.e_"}
    return decoder.renamed(decoder.experts(args), names | {"layernorm": "layernorm.0"})


def _uncounted_flops(args: Namespace) -> int:
    """The second attention and both MLPs, less the zero experts' share under even routing."""
    matrices = (x.shape for x in deepseek.attention(args) if len(x.shape) == 2)
    dense = sum(rows * columns for rows, columns in matrices)
    dense += 2 * (2 + args.swiglu) * args.hidden_size * args.ffn_hidden_size
    widths = args.qk_head_dim + args.qk_pos_emb_head_dim + args.v_head_dim
    zero, expert = args.num_zero_experts or 0, args.moe_ffn_hidden_size or args.ffn_hidden_size
    idle = args.moe_router_topk * (2 + args.swiglu) * args.hidden_size * expert
    idle = idle * zero // (zero + args.num_experts)
    scores = args.seq_length * args.num_attention_heads * widths
    return args.num_layers * (2 * (dense - idle) + scores)


def _from_hf(config: Any) -> dict[str, Any]:
    converters.require("head_dim", config.head_dim, config.qk_rope_head_dim)
    return {"num_zero_experts": config.zero_expert_num or None}


def _to_hf(args: Namespace) -> dict[str, Any]:
    return {
        "zero_expert_num": args.num_zero_experts or 0,
        "head_dim": args.qk_pos_emb_head_dim,
        "num_hidden_layers": 2 * args.num_layers,  # A source's would override `num_layers`.
    }


LONGCAT_FLASH = deepseek.DEEPSEEK_V3.derive(
    "longcat_flash",
    "LongcatFlashForCausalLM",
    spec=__name__,
    config_mapping={
        "num_layers": "num_layers",
        "ffn_hidden_size": "ffn_hidden_size",
        "moe_ffn_hidden_size": "expert_ffn_hidden_size",
        "moe_router_topk": "moe_topk",
    },
    fixed={
        "moe_router_score_function": "softmax",
        "moe_router_pre_softmax": True,
        "enable_mla_scale_q_lora": True,
        "enable_mla_scale_kv_lora": True,
    },
    converters=(
        *(*deepseek.LATENT, converters.SILU, moe_converters.scaling(), Converter(_from_hf, _to_hf)),
        # Only the published code and the engines read these. transformers assumes them.
        *(converters.only(f"mla_scale_{x}_lora", True) for x in ("q", "kv")),
        *(converters.only(x, False) for x in ("norm_topk_prob", "router_bias")),
        converters.only("zero_expert_type", "identity"),
        converters.only("attention_method", "MLA"),
    ),
    weights=partial(decoder.weights, attention=_attention, experts=_experts),
    uncounted_flops=_uncounted_flops,
    check=_check,
    engine_entries=lambda _: {},
    dropped=("model.mtp.",),
    remote_class="modeling_longcat_flash.LongcatFlashForCausalLM",
    aliases=("longcat",),
    mindspeed_specs=("longcat_spec",),
)
