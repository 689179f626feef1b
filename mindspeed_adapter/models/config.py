"""Each option that defines a model, once. This imports neither torch nor Megatron.

`--hf-model`, exports, resuming, `--use-checkpoint-args` and `plan` all work from this list.
"""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from mindspeed_adapter.messages import flag_of

# With another value: the weights mean nothing; they still load, and compute something else; the
# model is the same; only its adapters differ.
Kind = Literal["weights", "tunable", "run", "lora"]
LATENT_EPSILON = 1e-6  # Of MLA's latent norms in transformers, whatever config.json says.
LONGROPE = ("long_factor", "short_factor", "long_mscale", "short_mscale")


@dataclass(frozen=True)
class Option:
    name: str  # Of Megatron's argument.
    default: Any = None
    kind: Kind = "weights"
    flags: str = ""  # All that set it, if those are not just the one of its name.
    fields: str = ""  # The config fields that it sets, likewise.
    older: str = ""  # Its name in the checkpoints of Megatron 0.12 and MindSpeed-LLM.
    is_required: bool = False  # An export does not assume its default.
    applies: Callable[[Namespace], Any] = lambda args: True  # Whether a model reads it.

    @property
    def spellings(self) -> list[str]:
        return self.flags.split() or [flag_of(self.name)]


def _when(applies: Callable[[Namespace], Any], *options: Option) -> list[Option]:
    return [replace(option, applies=applies) for option in options]


def _has_layers(args: Namespace, symbols: str) -> bool:
    return not args.is_hybrid_model or bool(set(symbols) & set(args.hybrid_layer_pattern or ""))


def has_dense_mlp(args: Namespace) -> bool:
    if args.is_hybrid_model or "longcat" in str(args.spec):  # Beside any experts.
        return _has_layers(args, "-")
    return not (args.num_experts and args.moe_layer_freq == 1)


_INDEXER: list[tuple[str, int, Kind]] = [
    ("n_heads", 64, "weights"),
    ("head_dim", 128, "weights"),
    ("topk", 2048, "tunable"),
]
# fmt: off
_ALL = [
    Option("spec", None, "tunable", fields="transformer_layer_spec hybrid_stack_spec"),
    Option("num_layers", None, "tunable", "--num-layers --encoder-num-layers", is_required=True),
    Option("hidden_size", is_required=True),
    Option("vocab_size", None, "run"),
    Option("make_vocab_size_divisible_by", 128, "run"),
    Option("max_position_embeddings", None, "run", fields="seq_length"),
    Option("hidden_dropout", 0.1, "run"),
    Option("untie_embeddings_and_output_weights", False, "tunable",
           fields="share_embeddings_and_output_weights", is_required=True),
    Option("position_embedding_type", "learned_absolute", "tunable",
           "--position-embedding-type --use-rotary-position-embeddings"),
    Option("normalization", "LayerNorm"),
    Option("layernorm_epsilon", 1e-5, "tunable", "--norm-epsilon", older="norm_epsilon",
           is_required=True),
    Option("layernorm_zero_centered_gamma", False, older="apply_layernorm_1p add_rmsnorm_offset",
           flags="--apply-layernorm-1p --add-rmsnorm-offset"),
    Option("input_embeds_norm", False),
    Option("output_logit_softcapping", None, "tunable"),
    Option("mtp_num_layers"),
    Option("use_mup", False),
    Option("num_experts", fields="num_moe_experts"),
    Option("multi_latent_attention", False),
    *(Option(name, False) for name in ("enable_dsa_indexer", "kv_compress", "enable_mhc")),
    Option("is_hybrid_model", False),
    Option("hybrid_layer_pattern", flags="--hybrid-layer-pattern --hybrid-override-pattern",
           fields="hybrid_layer_pattern hybrid_override_pattern mtp_hybrid_override_pattern",
           older="hybrid_override_pattern"),
    Option("lora_target_modules", None, "lora"),
    *_when(lambda args: args.lora_target_modules,
        Option("lora_r", 16, "lora"),
        Option("lora_alpha", 32, "lora"),
    ),
    *_when(lambda args: args.mtp_num_layers,
        Option("mtp_use_repeated_layer", False),
        Option("mtp_before_final_norm", False, "run"),
    ),
    *_when(lambda args: args.use_mup,
        *map(Option, ("mup_base_hidden_size", "mup_base_head_dim")),
        *(Option(f"mup_{x}", 1.0)
          for x in ("width_mult", "embedding_mult", "output_mult", "attn_scale_power")),
    ),
    *_when(lambda args: _has_layers(args, "*-E"), Option(
        "add_bias_linear", True, flags="--disable-bias-linear", is_required=True
    )),
    *_when(has_dense_mlp, Option("ffn_hidden_size", is_required=True)),
    *_when(lambda args: _has_layers(args, "-E"),
        Option("swiglu", False, fields="gated_linear_unit activation_func"),
        Option("squared_relu", False, fields="activation_func"),
        Option("quick_geglu", False, fields="gated_linear_unit activation_func"),
        Option("gelu_tanh", False),
        Option("glu_linear_offset", 0.0),
        Option("activation_func_clamp_value",
               flags="--activation-func-clamp-value --swiglu-limit"),
    ),
    *_when(lambda args: _has_layers(args, "*"),
        Option("num_attention_heads", is_required=True),
        Option("add_qkv_bias", False),
        Option("attention_dropout", 0.1, "run"),
        Option("attention_output_gate", False,
               flags="--attention-output-gate --use-gated-attention"),
        Option("qk_layernorm", False),
        Option("qk_l2_norm", False),
        Option("softmax_scale"),
        Option("query_pre_attn_scalar"),
        Option("attn_logit_softcapping", None, "tunable"),
        Option("softmax_type", "vanilla"),
        Option("window_size", None, "tunable", "--window-size --interleave-sliding-window"),
        Option("window_attn_skip_freq", None, "tunable",
               "--window-attn-skip-freq --interleave-sliding-window"),
        Option("rotary_base", 10000, "tunable", is_required=True),
        Option("rotary_percent", 1.0, flags="--rotary-percent --partial-rotary-factor",
               older="partial_rotary_factor"),
        Option("rotary_interleaved", False, flags="--rotary-interleaved --use-glm-rope",
               older="use_glm_rope"),
        Option("rotary_seq_len_interpolation_factor", None, "tunable",
               fields="seq_len_interpolation_factor"),
        Option("rope_scaling_type", None, "tunable", "--rope-scaling-type --use-rope-scaling",
               "rope_scaling_type rope_scaling"),
        Option("dynamic_factor", None, "tunable"),
        Option("window_rotary_base", None, "tunable"),
        Option("no_rope_freq"),
        Option("mrope_section"),
        Option("linear_attention_freq", flags="--linear-attention-freq --full-attention-interval"),
    ),
    *_when(lambda args: args.linear_attention_freq,
        Option("linear_conv_kernel_dim", 4, flags="--linear-conv-kernel-dim --mamba-d-conv"),
        Option("linear_key_head_dim", 128),
        Option("linear_value_head_dim", 128),
        Option("linear_num_key_heads", 16),
        Option("linear_num_value_heads", 32),
    ),
    *_when(lambda args: _has_layers(args, "*") and not args.multi_latent_attention,
        Option("group_query_attention", False, fields="num_query_groups"),
        Option("num_query_groups", 1),
        Option("kv_channels"),
    ),
    *_when(lambda args: args.rope_scaling_type == "llama3",
        Option("rope_factor", None, "tunable", "--rope-scaling-factor",
               "rope_factor rope_scaling_factor"),
        Option("low_freq_factor", None, "tunable"),
        Option("high_freq_factor", None, "tunable"),
    ),
    *_when(lambda args: args.rope_scaling_type in ("llama3", "longrope"),
        Option("rope_original_length", None, "tunable", "--original-max-position-embeddings "
               "--rope-scaling-original-max-position-embeddings",
               older="original_max_position_embeddings"),
    ),
    *_when(lambda args: args.rope_scaling_type == "longrope",
        *(Option(name, None, "tunable") for name in LONGROPE),
    ),
    *_when(lambda args: args.multi_latent_attention or args.position_embedding_type == "yarn",
        Option("rotary_scaling_factor", 1.0, "tunable",
               "--rotary-scaling-factor --rope-scaling-factor --rope-factor"),
        Option("yarn_original_max_position_embeddings", None, "tunable",
               "--yarn-original-max-position-embeddings "
               "--rope-scaling-original-max-position-embeddings --original-seq-len",
               "original_max_position_embeddings", "rope_scaling_original_max_position_embeddings"),
        *(Option(f"yarn_beta_{x}", None, "tunable", f"--yarn-beta-{x} --beta-{x}", f"beta_{x}",
                 f"beta_{x}") for x in ("fast", "slow")),
        Option("yarn_correction_range_round_to_int", True, "tunable",
               "--no-yarn-correction-range-round-to-int --yarn-correction-range-round-to-int"),
    ),
    *_when(lambda args: not args.kv_compress
           and (args.multi_latent_attention or args.position_embedding_type == "yarn"),
        Option("mscale", 1.0, "tunable", "--mscale --rope-scaling-mscale",
               older="rope_scaling_mscale"),
        Option("mscale_all_dim", 0.0, "tunable", "--mscale-all-dim --rope-scaling-mscale-all-dim",
               older="rope_scaling_mscale_all_dim"),
    ),
    *_when(lambda args: args.multi_latent_attention,
        Option("q_lora_rank"),
        Option("qk_head_dim", 128, older="qk_nope_head_dim"),
        Option("qk_pos_emb_head_dim", 64, older="qk_rope_head_dim"),
        Option("rope_type"),
    ),
    *_when(lambda args: args.multi_latent_attention and not args.kv_compress,
        Option("kv_lora_rank", 32),
        Option("v_head_dim", 128),
        Option("latent_norm_epsilon", LATENT_EPSILON, "tunable"),
        *(Option(f"enable_mla_scale_{x}_lora", False) for x in ("q", "kv")),
    ),
    *_when(lambda args: args.enable_dsa_indexer,
        *(Option(f"dsa_indexer_{x}", size, kind, f"--index-{x} --dsa-indexer-{x}".replace("_", "-"))
          for x, size, kind in _INDEXER),
        Option("dsa_indexer_rope_interleaved", False,
               flags="--apply-rope-no-in-complex --dsa-indexer-rope-interleaved"),
        Option("index_topk_pattern",
               flags="--index-topk-pattern --index-topk-freq --dsa-indexer-topk-freq"),
    ),
    *_when(lambda args: args.kv_compress,
        Option("compress_ratios"),
        Option("compress_rope_theta", 160000.0, "tunable"),
        Option("sliding_window_size", 128, "tunable"),
        Option("o_groups", 8),
        Option("o_lora_rank", 1024),
        Option("n_hash_layers", 0),
        Option("hc_mult", 4),
        Option("hc_sinkhorn_iters", 20, "tunable"),
        Option("hc_eps", 1e-6, "tunable"),
    ),
    *_when(lambda args: args.num_experts,
        Option("moe_layer_freq", 1, flags="--moe-layer-freq --first-k-dense-replace"),
        Option("moe_ffn_hidden_size", flags="--moe-ffn-hidden-size --moe-intermediate-size",
               older="moe_intermediate_size"),
        Option("moe_shared_expert_intermediate_size",
               flags="--moe-shared-expert-intermediate-size --n-shared-experts"),
        Option("moe_shared_expert_gate", False, older="shared_expert_gate",
               flags="--moe-shared-expert-gate --shared-expert-gate"),
        Option("moe_latent_size"),
        Option("num_zero_experts"),
        Option("moe_apply_probs_on_input", False),
        Option("moe_router_score_function", "softmax", is_required=True),
        Option("moe_router_enable_expert_bias", False),
        Option("moe_router_load_balancing_type", "aux_loss"),
        Option("moe_router_dtype", None, "run", "--moe-router-dtype --router-gating-in-fp32"),
        Option("moe_router_topk", 2, "tunable", is_required=True),
        Option("moe_router_pre_softmax", False, "tunable"),
        Option("norm_topk_prob", False, "tunable"),
        Option("moe_router_num_groups", None, "tunable", older="n_group"),
        Option("moe_router_group_topk", None, "tunable", older="topk_group",
               fields="moe_router_group_topk moe_router_topk_limited_devices"),
        Option("moe_router_group_score_topk", None, "tunable"),
        Option("moe_router_topk_scaling_factor", None, "tunable", older="routed_scaling_factor"),
    ),
    *_when(lambda args: args.is_hybrid_model,
        Option("mamba_state_dim", 128, is_required=True),
        Option("mamba_head_dim", 64, is_required=True),
        Option("mamba_num_groups", 8, is_required=True),
        Option("mamba_num_heads"),
        Option("mamba_expand"),
        Option("mamba_d_conv", 4),
        Option("mamba_norm_epsilon", 1e-5, "tunable"),
        Option("mamba_chunk_size", 256, "run"),
    ),
]
# fmt: on
# Megatron's and MindSpeed-LLM's, which no family has. A checkpoint may, and is then not taken for
# a model without.
ELSEWHERE = """
    activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear mtp_hsm geglu
    apply_residual_connection_post_layernorm attention_latent_norm_epsilon
    enable_mhc_connections wide_residual_num_streams experimental_attention_variant dim_model_base
    heterogeneous_layers_config_path hybrid_attention_ratio hybrid_mlp_ratio moe_num_hash_layers
    moe_shortcut_connection moe_use_norm_before_up_proj moe_mlp_glu_interleave_size scale_depth
    moe_shared_expert_glu_interleave_size scale_emb embedding_multiplier_scale
    output_multiplier_scale
""".split()  # noqa: SIM905
OPTIONS = {option.name: option for option in (*_ALL, *map(Option, ELSEWHERE))}
# Each has an entry for every layer.
BY_LAYER = ("linear_attention_freq", "index_topk_pattern", "compress_ratios")
DEFAULTS = {name: option.default for name, option in OPTIONS.items()}


def spell(name: str, value: Any) -> str:
    """An option, as the user would type it."""
    flag = OPTIONS[name].spellings[0]
    value = value is False if flag.startswith(("--disable-", "--no-yarn")) else value
    if value is None or value is False:
        return f"no {flag}"
    return flag if value is True else f"{flag} {value}"


def differences(args: Namespace, wanted: dict[str, Any]) -> list[str]:
    """The options in `wanted` that either model reads, and that `args` has otherwise.

    Both are as `describe` gives them. None, False and 0 all mean that something is off.
    """
    other = Namespace(**vars(args) | wanted)
    return [
        name
        for name, option in OPTIONS.items()
        if (getattr(args, name) or None) != (getattr(other, name) or None)
        and (option.applies(args) or option.applies(other))
    ]


def given_options(args: Namespace) -> set[str]:
    """Those that the user has chosen. A typed value may be the default, and Python types none."""
    typed = getattr(args, "typed_flags", ())
    found = {
        name
        for name, option in OPTIONS.items()
        if getattr(args, name, None) not in (None, option.default)
        or any(flag in typed for flag in option.spellings)
    }
    return vars(args).setdefault("given_options", found)


def fill(args: Namespace, options: dict[str, Any]) -> None:
    """Set those that the user has not, and that this Megatron has."""
    given = given_options(args)
    vars(args).update({n: x for n, x in options.items() if n in args and n not in given})
