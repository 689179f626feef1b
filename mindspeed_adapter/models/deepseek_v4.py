"""DeepSeek-V4, under the names that DeepSeek publishes it with."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from mindspeed_adapter.indexers import INDEXED_RATIO
from mindspeed_adapter.models import converters, decoder, moe_converters
from mindspeed_adapter.models.converters import require
from mindspeed_adapter.models.deepseek_v32 import DEEPSEEK_V32
from mindspeed_adapter.models.describe import normalisation
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.weights import Shape, WeightMapping, in_layer, vocabulary

KINDS = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")
ROUNDED = "The sinks, position biases and streams' weights are float32, and this run rounds them."
OF_EXPERTS = {decoder.MLP_NORM: "ffn_norm", "e_score_correction_bias": "bias"}


def _same(ours: str, theirs: str, shapes: dict[str, Shape]) -> decoder.Weights:
    for name, shape in shapes.items():
        yield WeightMapping(ours + name, {theirs + name.replace("linear_", ""): shape})


def _mixer(args: Namespace, ours: str, theirs: str, rows: int, kinds: int) -> decoder.Weights:
    shapes = {"fn": (rows, args.hc_mult * args.hidden_size), "base": (rows,), "scale": (kinds,)}
    return _same(f"{ours}.", f"{theirs}_", shapes)


def _head(args: Namespace, ours: str) -> decoder.Weights:
    yield decoder.norm(f"{ours}.weight", "norm", args.hidden_size)
    yield from _mixer(args, f"{ours}.hc_head", "hc_head", args.hc_mult, 1)


def _compressor(args: Namespace, ratio: int, width: int) -> dict[str, Shape]:
    wide = width * (1 + (ratio == INDEXED_RATIO))
    shapes = {f"linear_{x}.weight": (wide, args.hidden_size) for x in ("wkv", "wgate")}
    return {f"compressor.{name}": x for name, x in (shapes | {"ape": (ratio, wide)}).items()} | {
        "compressor.norm.weight": (width,)
    }


def _attention(args: Namespace, ratio: int) -> decoder.Weights:
    hidden, heads, width = args.hidden_size, args.num_attention_heads, args.qk_head_dim
    rank, outputs = args.q_lora_rank, args.o_groups * args.o_lora_rank
    for ours, theirs, shape, dim in (
        ("linear_q_down_proj.weight", "wq_a.weight", (rank, hidden), None),
        ("linear_q_up_proj.weight", "wq_b.weight", (heads * width, rank), 0),
        ("linear_kv_proj.weight", "wkv.weight", (width, hidden), None),
        ("linear_o_group_proj", "wo_a.weight", (outputs, heads * width // args.o_groups), 0),
        ("linear_proj.weight", "wo_b.weight", (hidden, outputs), 1),
        ("attn_sink", "attn_sink", (heads,), 0),
    ):
        yield WeightMapping(ours, {theirs: shape}, dim)
    yield from _same("", "", {"q_norm.weight": (rank,), "kv_norm.weight": (width,)})
    yield from _same("", "", _compressor(args, ratio, width) if ratio else {})
    if ratio == INDEXED_RATIO:
        heads, width = args.dsa_indexer_n_heads, args.dsa_indexer_head_dim
        shapes = {"linear_wq_b.weight": (heads * width, rank)} | _compressor(args, ratio, width)
        yield from _same(
            "indexer.", "indexer.", shapes | {"linear_weights_proj.weight": (heads, hidden)}
        )


def _layer(args: Namespace, ratio: int, is_hashed: bool) -> decoder.Weights:
    yield decoder.norm("input_layernorm.weight", "attn_norm", args.hidden_size)
    yield from (weight.within("self_attention", "attn") for weight in _attention(args, ratio))
    for name in ("hc_attn", "hc_ffn"):
        yield from _mixer(args, name, name, (2 + args.hc_mult) * args.hc_mult, 3)
    own = Namespace(**vars(args))
    own.moe_router_enable_expert_bias &= not is_hashed
    yield from decoder.renamed(decoder.experts(own, "ffn", ("w1", "w3", "w2")), OF_EXPERTS)
    if is_hashed:
        table = {"ffn.gate.tid2eid": (args.vocab_size, args.moe_router_topk)}
        yield WeightMapping("mlp.router.tid2eid", table)


def _weights(args: Namespace) -> decoder.Weights:
    hidden, depths = args.hidden_size, [f"mtp.{n}" for n in range(args.mtp_num_layers or 0)]
    embedding, *head = vocabulary(args, "embed.weight")
    yield replace(embedding, copies=tuple(f"{x}.emb.tok_emb.weight" for x in depths))
    for number, ratio in enumerate(args.compress_ratios):
        weights = in_layer(args, number, _layer(args, ratio, number < args.n_hash_layers))
        for each in weights:  # transformers has other names in memory, and PEFT takes those.
            yield replace(each.renamed(lambda x: x.removeprefix("model.")), peft_adapts=False)
    yield from _head(args, "decoder.final_layernorm")
    for weight in head:
        weight = weight.renamed(lambda name: name.removeprefix("lm_"))
        yield replace(weight, copies=tuple(f"{x}.head.weight" for x in depths))
    for number, theirs in enumerate(depths):
        for weight in (
            *(decoder.norm(f"{name}.weight", name, hidden) for name in ("enorm", "hnorm")),
            *_same("", "", {f"{x}_proj.weight": (hidden, hidden) for x in "eh"}),
            *(weight.within("transformer_layer") for weight in _layer(args, 0, False)),
            *_head(args, "final_layernorm"),
        ):
            yield weight.within(f"mtp.layers.{number}", theirs)


def _from_hf(config: Any) -> dict[str, Any]:
    rates, hashed = config.compress_rates, config.mlp_layer_types.count("hash_moe")
    require(f"The rate of {KINDS[1]}", rates[KINDS[1]], INDEXED_RATIO)
    require(f"The rate of {KINDS[2]} is {INDEXED_RATIO}:", rates[KINDS[2]] == INDEXED_RATIO, False)
    require("mlp_layer_types", config.mlp_layer_types, sorted(config.mlp_layer_types))
    main, rope = (config.rope_parameters[name] for name in ("main", "compress"))
    require("The RoPE type", main["rope_type"], "default")
    require("The RoPE type of compressing layers", rope["rope_type"], "default", "yarn")
    require("YaRN's attention_factor", rope.get("attention_factor", 1), 1)
    require("YaRN's truncate", rope.get("truncate", True), True)
    return (converters.yarn_options(rope) if rope.get("factor", 1) != 1 else {}) | {
        **normalisation("sqrtsoftplus", config.num_experts_per_tok, True),
        "compress_ratios": [rates.get(kind, 0) for kind in config.layer_types],
        "n_hash_layers": hashed,
        "rotary_base": converters.int_if_exact(main["rope_theta"]),
        "compress_rope_theta": rope["rope_theta"],
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "moe_shared_expert_intermediate_size": config.moe_intermediate_size,
        "mtp_num_layers": config.num_nextn_predict_layers or None,
    }


def _to_hf(args: Namespace) -> dict[str, Any]:
    ratios = args.compress_ratios or []
    yarn = converters.yarn_entries(args) if args.rotary_scaling_factor != 1 else None
    heavy = next((x for x in ratios if x not in (0, INDEXED_RATIO)), 128)
    return {
        "layer_types": [KINDS[bool(x) + (x not in (0, INDEXED_RATIO))] for x in ratios],
        "compress_rates": {KINDS[1]: INDEXED_RATIO, KINDS[2]: heavy},
        "compress_ratios": ratios + [0] * (args.mtp_num_layers or 0),
        "mlp_layer_types": ["hash_" * (n < args.n_hash_layers) + "moe" for n in range(len(ratios))],
        "num_hash_layers": args.n_hash_layers,
        "rope_theta": float(args.rotary_base),
        "compress_rope_theta": args.compress_rope_theta,
        "rope_scaling": yarn and yarn | {"type": "yarn", "rope_type": "yarn"},
        "qk_rope_head_dim": args.qk_pos_emb_head_dim,
        "partial_rotary_factor": args.qk_pos_emb_head_dim / args.qk_head_dim,
        "num_nextn_predict_layers": args.mtp_num_layers or 0,
    }


SAME = ("q_lora_rank", "o_groups", "o_lora_rank", "hc_mult", "hc_sinkhorn_iters", "hc_eps")
ONLY = {"scoring_func": "sqrtsoftplus", "n_shared_experts": 1, "num_key_value_heads": 1}
ONLY |= {"norm_topk_prob": True, "attention_bias": False, "tie_word_embeddings": False}

DEEPSEEK_V4 = DEEPSEEK_V32.derive(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    config_mapping={
        **{name: name for name in SAME},
        **dict.fromkeys(("ffn_hidden_size", "kv_lora_rank", "qk_pos_emb_head_dim", "v_head_dim")),
        "qk_head_dim": "head_dim",
        "sliding_window_size": "sliding_window",
        "activation_func_clamp_value": "swiglu_limit",
    },
    fixed={
        **moe_converters.SIGMOID,
        "moe_router_score_function": "sqrtsoftplus",
        **dict.fromkeys(("kv_compress", "enable_mhc", "untie_embeddings_and_output_weights"), True),
    },
    converters=(
        *(Converter(_from_hf, _to_hf), moe_converters.scaling(), converters.SILU),
        *(converters.only(*entry) for entry in ONLY.items()),
    ),
    weights=_weights,
    notices=lambda config, args: [ROUNDED] * bool(vars(args).get("bf16") or vars(args).get("fp16")),
    before_export=lambda args: None,
    engine_entries=lambda _: {"topk_method": "noaux_tc"},
    aliases=("deepseek4", "deepseek4_base"),
    mindspeed_specs=("deepseek4_spec",),
)
