"""MindSpeed's spellings as Megatron's, for a launch's arguments and a checkpoint's alike."""

import math
from argparse import Namespace
from typing import Any

from mindspeed_adapter.indexers import index_pattern

# The options that they lead to are in `config.py`.
SPELLINGS = """
    use_rope_scaling use_rotary_position_embeddings first_k_dense_replace n_shared_experts
    sliding_window interleave_sliding_window moe_router_topk_limited_devices
    full_attention_interval dsa_indexer_topk_freq dsa_indexer_skip_topk_offset
    compress_rope_factor original_seq_len seq_aux
""".split()  # noqa: SIM905

_NO_GROUPS = {"moe_router_num_groups": None, "moe_router_group_topk": None, "seq_aux": False}
_NO_BIAS = {"moe_router_enable_expert_bias": False}
_NO_SCALE = {"moe_router_topk_scaling_factor": None, "norm_topk_prob": False}
# MindSpeed's balancing types: Megatron's for each, and the options that it never reads.
ROUTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "softmax_topk": ("none", _NO_GROUPS),
    "pai_megatron_aux_loss": ("aux_loss", _NO_GROUPS | _NO_BIAS | _NO_SCALE),
    "group_limited_greedy": ("aux_loss", _NO_BIAS),
}


def yarn_conflict(args: Namespace) -> str | None:
    """Why `--rope-scaling-type yarn` cannot apply, if it cannot."""
    is_rope = args.position_embedding_type in ("rope", "yarn")
    if not is_rope and not args.use_rotary_position_embeddings:
        return "RoPE scaling needs --position-embedding-type rope. Add it."
    if args.use_rope_scaling:
        return "--use-rope-scaling is Llama 3's scaling, not YaRN. Remove it."
    if args.multi_latent_attention and args.rope_type == "rope":
        return "--rope-type rope switches YaRN off. Remove it, or --rope-scaling-type yarn."
    if args.rope_factor and args.rotary_scaling_factor not in (1, args.rope_factor):
        return "--rope-scaling-factor and --rotary-scaling-factor differ. Give one of them."
    return None


def longrope_mscale(factor: float, length: float) -> float:
    """What LongRoPE multiplies the rotated channels by, to stretch `length` by `factor`."""
    return math.sqrt(1 + math.log(factor) / math.log(length)) if min(factor, length) > 1 else 1.0


def _translate_longrope(args: Namespace) -> None:
    length = args.yarn_original_max_position_embeddings or args.rope_original_length
    args.rope_original_length, args.yarn_original_max_position_embeddings = length, None
    if length and args.max_position_embeddings and args.long_mscale is args.short_mscale is None:
        factor = args.max_position_embeddings / length
        args.long_mscale = args.short_mscale = longrope_mscale(factor, length)


def translate_rope(args: Namespace) -> None:
    if args.dynamic_factor == 1:
        args.dynamic_factor = None
    if args.rope_scaling_type == "plm":
        args.rope_scaling_type = None
    if args.rope_scaling_type == "longrope":
        _translate_longrope(args)
    if args.rope_scaling_type == "yarn" and not yarn_conflict(args):
        if args.rope_factor is not None:
            args.rotary_scaling_factor = args.rope_factor
        args.rope_scaling_type = args.rope_factor = None
        if not args.multi_latent_attention:
            args.position_embedding_type = "yarn"
            # Upstream reads either legacy flag as a demand for plain RoPE.
            args.use_rotary_position_embeddings, args.add_position_embedding = False, True
            # Here MindSpeed's factor is the ratio of the two lengths, whatever its flag says.
            length = args.yarn_original_max_position_embeddings
            if length and args.max_position_embeddings:
                args.rotary_scaling_factor = args.max_position_embeddings / length
    if args.multi_latent_attention and args.position_embedding_type == "yarn":
        args.position_embedding_type = "rope"  # MLA rotates by itself.
    if (args.use_rope_scaling and not args.rope_scaling_type) or args.rope_scaling_type == "llama3":
        args.use_rope_scaling, args.rope_scaling_type = True, "llama3"


def translate_window(args: Namespace) -> None:
    if args.interleave_sliding_window and not args.window_size:
        args.window_size, args.window_attn_skip_freq = (args.interleave_sliding_window - 1, 0), 2


def translate_delta(args: Namespace) -> None:
    if args.full_attention_interval:  # MindSpeed-LLM's layer has the gate whatever the flags.
        args.linear_attention_freq, args.attention_output_gate = args.full_attention_interval, True
        args.linear_conv_kernel_dim = getattr(args, "mamba_d_conv", 4)
    if isinstance(pattern := args.linear_attention_freq, int) and pattern > 0:
        pattern = [int((layer + 1) % pattern > 0) for layer in range(args.num_layers or 0)]
    if isinstance(pattern, list):
        args.linear_attention_freq = pattern if any(pattern) else None


def translate_sparse(args: Namespace) -> None:
    if args.enable_dsa_indexer:
        pattern = index_pattern(args)
        args.index_topk_pattern = None if pattern == "F" * (args.num_layers or 0) else pattern
    if not args.kv_compress:
        return
    # DeepSeek lists the prediction layer's too, which is 0.
    args.compress_ratios = args.compress_ratios and args.compress_ratios[: args.num_layers]
    if args.position_embedding_type == "deepseek4":
        args.position_embedding_type = "rope"
    if args.compress_rope_factor:
        args.rotary_scaling_factor, args.rope_factor = args.compress_rope_factor, None
    if args.original_seq_len:
        args.yarn_original_max_position_embeddings = args.original_seq_len


def shared_size(args: Namespace) -> int:
    return args.n_shared_experts * (args.moe_ffn_hidden_size or args.ffn_hidden_size or 0)


def balancing(settings: Any) -> list[str]:
    kinds = settings.moe_router_load_balancing_type or "none"
    return [kinds] if isinstance(kinds, str) else kinds


def translate_routing(args: Namespace) -> list[str]:
    """Each of MindSpeed's balancing types is a whole router. Returns what that has overridden."""
    kind, *others = balancing(args)
    if others or kind not in ROUTERS:
        return []
    args.moe_router_load_balancing_type, unread = ROUTERS[kind]
    if kind == "group_limited_greedy":
        args.moe_router_group_score_topk = 1
        if args.norm_topk_prob and args.moe_router_topk > 1:  # DeepSeek-V2 does one or the other.
            unread = unread | {"moe_router_topk_scaling_factor": None}
    unread = unread | {"moe_router_score_function": "softmax"}
    overridden = [name for name, x in unread.items() if vars(args)[name] != x]
    vars(args).update(unread, moe_router_pre_softmax=True)
    return overridden


def translate_experts(args: Namespace) -> None:
    if args.moe_layer_freq == -1:  # Scripts say so for every layer.
        args.moe_layer_freq = 1
    dense, pattern = args.first_k_dense_replace or 0, args.moe_layer_freq
    if dense > 0 and pattern and args.num_layers:  # Scripts say -1 for none.
        if isinstance(pattern, int):
            pattern = [int(layer % pattern == 0) for layer in range(args.num_layers)]
        args.moe_layer_freq = [kind if layer >= dense else 0 for layer, kind in enumerate(pattern)]
    if args.n_shared_experts and args.moe_shared_expert_intermediate_size is None:
        args.moe_shared_expert_intermediate_size = shared_size(args)


def is_hybrid(args: Namespace) -> bool:
    marks = ("is_hybrid_model", "hybrid_layer_pattern", "hybrid_override_pattern")
    return any(map(vars(args).get, marks)) or "mamba_spec" in str(args.spec)
