"""Megatron's arguments as a description of a model."""

from argparse import Namespace
from typing import Any

from mindspeed_adapter.checkpoints.slots import drop_noop_layers
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import mamba
from mindspeed_adapter.hf.moe_settings import describe_experts, describe_latent_rope
from mindspeed_adapter.messages import flag_of

FLAG_NAMES = {
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "rope_factor": "--rope-scaling-factor",
    "rope_original_length": "--original-max-position-embeddings",
}
# What Megatron 0.12 and MindSpeed-LLM called them.
OLDER_NAMES = {
    "layernorm_epsilon": "norm_epsilon",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "rope_original_length": "original_max_position_embeddings",
    "moe_ffn_hidden_size": "moe_intermediate_size",
}
# MindSpeed-LLM's flags that change what a model computes and leave its tensors alone.
FOREIGN = (
    "add_rmsnorm_offset",
    "attn_logit_softcapping",
    "dim_model_base",
    "enable_mla_scale_kv_lora",
    "enable_mla_scale_q_lora",
    "geglu",
    "gelu_tanh",
    "input_embeds_norm",
    "interleave_sliding_window",
    "output_logit_softcapping",
    "output_multiplier_scale",
    "query_pre_attn_scalar",
    "scale_depth",
    "scale_emb",
    "use_glm_rope",
)
REQUIRED = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "max_position_embeddings",
    "layernorm_epsilon",
    "rotary_base",
    "add_bias_linear",
    "untie_embeddings_and_output_weights",
)
REQUIRED_OF_EXPERTS = ("moe_router_topk", "moe_router_score_function")
LLAMA3_DEFAULTS = {
    "rope_factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "rope_original_length": 8192,
}


def spell(dest: str, value: Any) -> str:
    """A setting, as the user would have typed it."""
    if dest == "add_bias_linear":
        return "no --disable-bias-linear" if value else "--disable-bias-linear"
    flag = FLAG_NAMES.get(dest, flag_of(dest))
    if value is None or value is False:
        return f"no {flag}"
    return flag if value is True else f"{flag} {value}"


def differences(settings: Namespace, wanted: dict[str, Any]) -> list[str]:
    """Where `settings` differ from `wanted`. None, False and 0 all mean that something is off."""
    return [d for d, x in wanted.items() if (getattr(settings, d, x) or None) != (x or None)]


def in_todays_names(arguments: dict[str, Any]) -> dict[str, Any]:
    """Saved arguments, with what Megatron 0.12 and MindSpeed-LLM spelled otherwise added."""
    given = dict(arguments)
    drop_noop_layers(given)
    for dest, older in OLDER_NAMES.items():
        if older in given:
            given.setdefault(dest, given[older])
    if given.get("rope_scaling_type") and not given.get("rope_factor"):
        given["rope_factor"] = given.get("rope_scaling_factor")
    if given.get("use_rope_scaling"):
        given["rope_scaling_type"] = "llama3"
    if given.get("use_rotary_position_embeddings"):
        given["position_embedding_type"] = "rope"
    if given.get("sliding_window") and not given.get("window_size"):
        given["window_size"] = (given["sliding_window"] - 1, 0)
    return given


def describe(arguments: dict[str, Any], fallback: dict[str, Any]) -> Namespace:
    """A run's model in the tables' terms, one spelling for each meaning.

    The arguments may be Megatron 0.12's. `fallback` supplies those that they lack.
    """
    given = in_todays_names(arguments)
    s = Namespace(**fallback | given)

    foreign = [spell(dest, given[dest]) for dest in FOREIGN if given.get(dest)]
    if (scale := given.get("embedding_multiplier_scale")) not in (None, 1):
        foreign.append(spell("embedding_multiplier_scale", scale))
    if foreign:
        raise AdapterError(f"No supported architecture has {', '.join(foreign)}.")
    has_experts = bool(getattr(s, "num_experts", None))
    if has_experts and not getattr(s, "ffn_hidden_size", None):  # Mixtral has no dense layers.
        s.ffn_hidden_size = getattr(s, "moe_ffn_hidden_size", None)
    s.is_hybrid_model = mamba.is_mamba(vars(s))
    required = mamba.REQUIRED if s.is_hybrid_model else REQUIRED + REQUIRED_OF_EXPERTS * has_experts
    if missing := [dest for dest in required if getattr(s, dest, None) is None]:
        raise AdapterError(
            f"The checkpoint does not record {', '.join(missing)}. Name the model that it came "
            "from with --hf-model."
        )
    if s.is_hybrid_model:
        mamba.describe_mamba(s)
        return s
    if has_experts:
        describe_experts(s)
    is_latent = has_experts and s.multi_latent_attention
    if is_latent:
        describe_latent_rope(s, arguments)
    optional = ("kv_channels", "window_size", "window_attn_skip_freq", "rope_scaling_type")
    for dest in (*optional, "rotary_seq_len_interpolation_factor", *LLAMA3_DEFAULTS):
        vars(s).setdefault(dest, None)
    for dest, default in LLAMA3_DEFAULTS.items():
        setattr(s, dest, (getattr(s, dest) or default) if s.rope_scaling_type == "llama3" else None)
    vars(s).setdefault("rotary_percent", 1.0)
    if is_latent:
        s.group_query_attention = False
    elif not getattr(s, "group_query_attention", False):
        s.group_query_attention, s.num_query_groups = True, s.num_attention_heads
    s.kv_channels = s.kv_channels or s.hidden_size // s.num_attention_heads
    s.add_qkv_bias = s.add_bias_linear or getattr(s, "add_qkv_bias", False)
    s.qk_layernorm = getattr(s, "qk_layernorm", False)
    s.attention_dropout = getattr(s, "attention_dropout", 0.0)
    _describe_window(s)
    return s


def _describe_window(s: Namespace) -> None:
    pattern = s.window_attn_skip_freq
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(s.num_layers)]
    windowed = [int(bool(each)) for each in pattern or [1]][: s.num_layers]
    has_window = s.window_size and s.window_size[0] >= 0 and any(windowed)
    s.window_size = tuple(s.window_size) if has_window else None
    s.window_attn_skip_freq = windowed if has_window and not all(windowed) else None
