"""MiniMax-M2: `--spec mindspeed_adapter.models.minimax layer_spec`."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from mindspeed_adapter.layers.heads_norm import HeadsNorm
from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.models import converters, decoder, mistral, moe_converters
from mindspeed_adapter.models.family import Converter


def _layer(config: Any, layer_number: int) -> Any:
    layer = transformer_layer(config, layer_number)
    attention = layer.submodules.self_attention.submodules
    attention.q_layernorm = partial(HeadsNorm, config.num_attention_heads)
    attention.k_layernorm = partial(HeadsNorm, config.num_query_groups)
    return layer


layer_spec = per_layer_spec(_layer)


def _check(args: Namespace) -> Iterator[str]:
    is_plain = args.normalization == "RMSNorm" and not args.layernorm_zero_centered_gamma
    if not (args.qk_layernorm and is_plain):
        yield "MiniMax's spec needs --qk-layernorm and RMSNorm, without --apply-layernorm-1p."
    if args.multi_latent_attention or args.linear_attention_freq or args.mtp_num_layers:
        yield "MiniMax's spec has no MLA, linear attention or multi-token prediction. Remove them."
    if args.qk_l2_norm:
        yield "MiniMax's spec has its own norm of queries and keys. Remove --qk-l2-norm."


def _attention(args: Namespace) -> decoder.Weights:
    yield from decoder.attention(Namespace(**vars(args) | {"qk_layernorm": False}))
    for x, heads in {"q": args.num_attention_heads, "k": args.num_query_groups}.items():
        size = heads * args.kv_channels
        yield decoder.norm(f"self_attention.{x}_layernorm.weight", f"self_attn.{x}_norm", size)


def _experts(args: Namespace) -> decoder.Weights:
    return decoder.renamed(mistral.experts(args), {"gate.e_score": "e_score"})


def _rotary_dim(args: Namespace) -> dict[str, Any]:
    return {"rotary_dim": int(args.kv_channels * args.rotary_percent)}


MINIMAX_M2 = mistral.MIXTRAL.derive(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    spec=__name__,
    fixed={**moe_converters.SIGMOID, "qk_layernorm": True},
    converters=(
        *converters.PARTIAL,
        *(moe_converters.NORMALISED_SIGMOID, Converter(lambda _: {}, _rotary_dim)),
        converters.only("router_jitter_noise", 0.0),
        # Only the published code and the engines read these. transformers assumes them.
        *(converters.only(x, True) for x in ("use_qk_norm", "use_routing_bias")),
        converters.only("qk_norm_type", "per_layer"),
        converters.only("scoring_func", "sigmoid"),
        converters.only("shared_intermediate_size", 0),
        converters.only("sliding_window", None),
    ),
    weights=partial(decoder.weights, attention=_attention, experts=_experts),
    check=_check,
    remote_class="modeling_minimax_m2.MiniMaxM2ForCausalLM",
    mindspeed_specs=("minimax_spec",),
)
