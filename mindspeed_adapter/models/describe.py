"""A run's or a checkpoint's arguments as a model, with one spelling for each meaning."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from mindspeed_adapter.models import spellings
from mindspeed_adapter.models.config import DEFAULTS, OPTIONS
from mindspeed_adapter.models.family import mindspeed_specs
from mindspeed_adapter.parallel.stages import drop_noop_layers

LLAMA3 = {
    "rope_factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "rope_original_length": 8192,
}
YARN_DEFAULTS = {
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
}
NO_YARN = {
    x: DEFAULTS[x] for x in ("rotary_scaling_factor", "mscale", "mscale_all_dim", *YARN_DEFAULTS)
}
# The other kinds choose or weigh the experts in their own way. The last is MindSpeed-LLM's.
TOP_K = {"none", "aux_loss", "seq_aux_loss", "global_aux_loss", "noaux_tc"}
# These specs build what the options alone do.
PLAIN_SPECS = ("llama_spec", "deepseek_spec", "mamba_spec")


def describe(arguments: dict[str, Any], fallback: dict[str, Any] | None = None) -> Namespace:
    """The arguments may be incomplete, or Megatron 0.12's. `fallback` supplies what they lack."""
    known = (fallback or {}) | _in_todays_names(arguments)
    args = Namespace(**dict.fromkeys(spellings.SPELLINGS) | DEFAULTS | known)
    args.is_hybrid_model = spellings.is_hybrid(args)
    if layers := (args.hybrid_layer_pattern or "").replace("|", ""):
        args.num_layers = len(layers)
    args.hybrid_layer_pattern = layers if set(layers) - {"M"} else None
    args.spec = args.spec and _describe_spec(*args.spec)
    args.lora_target_modules = args.lora_target_modules and sorted(args.lora_target_modules)
    args.add_qkv_bias = args.add_bias_linear or args.add_qkv_bias
    if not args.group_query_attention or args.num_query_groups is None:
        args.num_query_groups = args.num_attention_heads
    args.group_query_attention = not args.multi_latent_attention
    if args.hidden_size and args.num_attention_heads:
        args.kv_channels = args.kv_channels or args.hidden_size // args.num_attention_heads
    if args.is_hybrid_model and args.hidden_size and args.mamba_head_dim:
        inner = (args.mamba_expand or 2) * args.hidden_size
        args.mamba_num_heads = args.mamba_num_heads or inner // args.mamba_head_dim
        args.mamba_expand = args.mamba_num_heads * args.mamba_head_dim // args.hidden_size or 1
    spellings.translate_sparse(args)
    _describe_rope(args)
    _describe_window(args)
    spellings.translate_delta(args)
    if args.linear_attention_freq or args.enable_dsa_indexer or args.kv_compress:
        args.hetereogenous_dist_checkpoint = True
    if args.num_experts:
        _describe_experts(args)
    required = (name for name, each in OPTIONS.items() if each.is_required and each.applies(args))
    args.unrecorded = [name for name in required if known.get(name) is None]
    return args


def _in_todays_names(arguments: dict[str, Any]) -> dict[str, Any]:
    given = dict(arguments)
    drop_noop_layers(given)
    is_mindspeeds = "rope_scaling_mscale" in given
    if is_mindspeeds:  # MindSpeed-LLM never reads upstream's settings of YaRN.
        given |= NO_YARN | {"rope_type": None}
    for name, option in OPTIONS.items():
        for older in given.keys() & option.older.split():
            if name not in given or (given[older] and given[name] in (None, option.default)):
                given[name] = given[older]
    if is_mindspeeds and given.get("rope_scaling_type") not in ("yarn", "longrope"):
        given |= NO_YARN
    if given.get("consumed_train_samples"):  # A run that does not say had one epsilon.
        given.setdefault("latent_norm_epsilon", given.get("layernorm_epsilon"))
    if given.get("rope_scaling_type") and not given.get("rope_factor"):
        given["rope_factor"] = given.get("rope_scaling_factor")
    for name in ("embedding_multiplier_scale", "output_multiplier_scale"):
        if given.get(name) == 1:
            given[name] = None
    return given


def _describe_spec(module: str, *name: str) -> list[str] | None:
    module = mindspeed_specs().get(module, module)
    is_plain = module.startswith("mindspeed_adapter.") and module.endswith(PLAIN_SPECS)
    is_upstreams = module.partition(".")[0] in ("megatron", "mindspeed_llm", "local")
    return None if is_plain or is_upstreams else [module, *name]


def _describe_rope(args: Namespace) -> None:
    spellings.translate_rope(args)
    if args.use_rotary_position_embeddings:
        args.position_embedding_type = "rope"
    for name, default in LLAMA3.items():
        is_read = args.rope_scaling_type == "llama3"
        is_read |= args.rope_scaling_type == "longrope" and name == "rope_original_length"
        setattr(args, name, (getattr(args, name) or default) if is_read else None)
    if args.multi_latent_attention:  # Its plain RoPE is YaRN with a factor of 1.
        is_plain = args.rope_type == "rope"
        # On plain RoPE, the factor still scales the softmax through `mscale_all_dim`.
        if args.rotary_scaling_factor == 1 or (is_plain and not args.mscale_all_dim):
            vars(args).update(NO_YARN, rope_type=None)
        elif not is_plain:
            given = {name: getattr(args, name) or x for name, x in YARN_DEFAULTS.items()}
            vars(args).update(given, rope_type=None)
    elif args.position_embedding_type == "yarn":
        vars(args).update({name: getattr(args, name) or x for name, x in YARN_DEFAULTS.items()})
    args.yarn_correction_range_round_to_int = args.yarn_correction_range_round_to_int is not False


def _describe_window(args: Namespace) -> None:
    spellings.translate_window(args)
    if args.sliding_window and not args.window_size:
        args.window_size = (args.sliding_window - 1, 0)
    pattern = args.window_attn_skip_freq
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(args.num_layers or 0)]
    windowed = [int(bool(each)) for each in pattern or [1]][: args.num_layers]
    has_window = args.window_size and args.window_size[0] >= 0 and any(windowed)
    args.window_size = tuple(args.window_size) if has_window else None
    args.window_attn_skip_freq = windowed if has_window and not all(windowed) else None


def layer_pattern(has_experts: Iterable[Any]) -> int | list[int]:
    """As `--moe-layer-freq`."""
    kinds = [int(bool(each)) for each in has_experts]
    return 1 if all(kinds) else kinds


def normalisation(function: str, topk: int, sums_to_one: bool) -> dict[str, bool]:
    """The fewest switches that make the chosen experts' weights sum to 1, or not."""
    return {
        "moe_router_pre_softmax": function == "softmax" and (topk == 1 or not sums_to_one),
        "norm_topk_prob": topk == 1 and sums_to_one,
    }


def _describe_experts(args: Namespace) -> None:
    spellings.translate_routing(args)
    kinds = spellings.balancing(args)
    args.moe_router_load_balancing_type = next((x for x in kinds if x not in TOP_K), "aux_loss")
    args.moe_ffn_hidden_size = args.moe_ffn_hidden_size or args.ffn_hidden_size
    args.ffn_hidden_size = args.ffn_hidden_size or args.moe_ffn_hidden_size

    pattern = args.moe_layer_freq = args.moe_layer_freq or 1
    if pattern not in (1, -1):  # Layers are then stored apart, even if alike.
        args.hetereogenous_dist_checkpoint = True
    spellings.translate_experts(args)
    if isinstance(pattern := args.moe_layer_freq, int):
        pattern = [layer % pattern == 0 for layer in range(args.num_layers or 0)]
    args.moe_layer_freq = layer_pattern(pattern)

    function, topk = args.moe_router_score_function, args.moe_router_topk
    is_implied = not args.moe_router_pre_softmax if function == "softmax" else topk != 1
    vars(args).update(normalisation(function, topk, bool(is_implied or args.norm_topk_prob)))
    if kept := args.moe_router_topk_limited_devices:
        args.moe_router_num_groups = args.expert_model_parallel_size
        args.moe_router_group_topk = kept
    if args.moe_router_group_topk in (None, 0, args.moe_router_num_groups):
        args.moe_router_num_groups = args.moe_router_group_topk = None
        args.moe_router_group_score_topk = None
    elif function != "softmax" and topk // args.moe_router_group_topk == 2:
        # Only here does Megatron's own rule train as the stated one does.
        args.moe_router_group_score_topk = args.moe_router_group_score_topk or 2
    if args.moe_router_topk_scaling_factor == 1:
        args.moe_router_topk_scaling_factor = None
