"""One spelling for each meaning, among the settings of experts and of MLA's YaRN."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from mindspeed_adapter.errors import AdapterError

# What a run has when no flag says otherwise.
NO_YARN = {
    "rotary_scaling_factor": 1.0,
    "yarn_original_max_position_embeddings": None,
    "yarn_beta_fast": None,
    "yarn_beta_slow": None,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
}
YARN_DEFAULTS = {
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
}
MINDSPEED_YARN = {
    "rotary_scaling_factor": "rope_scaling_factor",
    "yarn_original_max_position_embeddings": "rope_scaling_original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "mscale": "rope_scaling_mscale",
    "mscale_all_dim": "rope_scaling_mscale_all_dim",
}
ROUTING = (
    "moe_router_group_topk",
    "moe_router_num_groups",
    "moe_router_pre_softmax",
    "moe_router_topk",
    "moe_router_topk_scaling_factor",
    "norm_topk_prob",
)
# MindSpeed-LLM's earlier names.
OLDER_ROUTING = {
    "moe_router_group_topk": "topk_group",
    "moe_router_num_groups": "n_group",
    "moe_router_topk_scaling_factor": "routed_scaling_factor",
}
# The other kinds choose or weigh the experts in their own way. The last two are MindSpeed-LLM's.
TOP_K_BALANCING = (
    "none",
    "aux_loss",
    "seq_aux_loss",
    "global_aux_loss",
    "noaux_tc",
    "softmax_topk",
)
OPTIONAL = (
    "moe_router_enable_expert_bias",
    "moe_shared_expert_intermediate_size",
    "mtp_num_layers",
    "multi_latent_attention",
    "q_lora_rank",
)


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


def describe_experts(s: Namespace) -> None:
    """`s` may hold upstream's spellings or MindSpeed's."""
    get = vars(s).get
    for dest in (*ROUTING, *OPTIONAL):
        vars(s).setdefault(dest, None)
    kinds = get("moe_router_load_balancing_type") or "none"
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind not in TOP_K_BALANCING:
            raise AdapterError(
                f"No supported architecture has --moe-router-load-balancing-type {kind}."
            )
        s.moe_router_pre_softmax = s.moe_router_pre_softmax or kind == "softmax_topk"
    for dest, older in OLDER_ROUTING.items():
        setattr(s, dest, get(dest) or get(older))
    s.moe_ffn_hidden_size = get("moe_ffn_hidden_size") or s.ffn_hidden_size
    if not s.moe_shared_expert_intermediate_size and get("n_shared_experts"):
        s.moe_shared_expert_intermediate_size = s.n_shared_experts * s.moe_ffn_hidden_size

    pattern, dense = get("moe_layer_freq") or 1, get("first_k_dense_replace") or 0
    if isinstance(pattern, list) or pattern > 1:  # Layers are then stored apart, even if alike.
        s.hetereogenous_dist_checkpoint = True
    if isinstance(pattern, int):
        pattern = [layer % pattern == 0 for layer in range(s.num_layers)]
    s.moe_layer_freq = layer_pattern(kind and n >= dense for n, kind in enumerate(pattern))

    function, topk = s.moe_router_score_function, s.moe_router_topk
    is_implied = not s.moe_router_pre_softmax if function == "softmax" else topk > 1
    vars(s).update(normalisation(function, topk, bool(is_implied or s.norm_topk_prob)))
    if devices := get("moe_router_topk_limited_devices"):
        s.moe_router_num_groups, s.moe_router_group_topk = s.expert_model_parallel_size, devices
    if s.moe_router_group_topk in (None, 0, s.moe_router_num_groups):
        s.moe_router_num_groups = s.moe_router_group_topk = None
    if s.moe_router_topk_scaling_factor == 1:
        s.moe_router_topk_scaling_factor = None


def describe_latent_rope(s: Namespace, given: dict[str, Any]) -> None:
    """Plain RoPE becomes YaRN with a factor of 1, which is the same."""
    is_named = given.get("rope_scaling_type") == "yarn"
    if "rope_scaling_mscale" in given:  # MindSpeed-LLM never reads upstream's settings.
        theirs = {dest: given.get(name) for dest, name in MINDSPEED_YARN.items()}
        vars(s).update(theirs if is_named else NO_YARN, rope_type=None)
    elif is_named and given.get("rope_factor"):
        s.rotary_scaling_factor = given["rope_factor"]
    if is_named:
        s.rope_scaling_type = None
    if s.position_embedding_type == "yarn":
        s.position_embedding_type = "rope"
    for dest, default in (NO_YARN | YARN_DEFAULTS).items():
        if getattr(s, dest, None) is None:
            setattr(s, dest, default)
    is_plain = getattr(s, "rope_type", None) == "rope"
    # On plain RoPE, the factor still scales the softmax through `mscale_all_dim`.
    if s.rotary_scaling_factor == 1 or (is_plain and not s.mscale_all_dim):
        vars(s).update(NO_YARN)
        is_plain = False
    s.rope_type = "rope" if is_plain else None


def taken(args: Namespace, published: dict[str, Any]) -> dict[str, Any]:
    """The settings of the part of a model that `--num-layers` and `--mtp-num-layers` ask for."""
    depths = min(args.mtp_num_layers or 0, published["mtp_num_layers"] or 0)
    part: dict[str, Any] = {"mtp_num_layers": depths or None}
    if isinstance(pattern := published.get("moe_layer_freq"), list):
        part["moe_layer_freq"] = layer_pattern(pattern[: args.num_layers])
    return published | part


def spelled_otherwise(args: Namespace) -> set[str]:
    """The settings that MindSpeed's flags will give, once they are translated."""
    get = vars(args).get
    is_given = {
        "moe_layer_freq": get("first_k_dense_replace") not in (None, -1),
        "moe_shared_expert_intermediate_size": get("n_shared_experts") is not None,
        "rotary_scaling_factor": get("rope_factor") is not None,
    }
    return {dest for dest in is_given if is_given[dest]}
