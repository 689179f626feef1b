"""`--use-checkpoint-args` restores the whole of an MLA, YaRN or MoE model."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.patches import mla, yarn
from mindspeed_adapter.patches.feature import Feature

feature = Feature("saved-model")

# Each changes what the weights compute, and upstream restores none of them.
SETTINGS = (
    "multi_latent_attention",
    *mla.WIDTHS,
    "qk_layernorm",
    "layernorm_epsilon",
    "rope_type",
    "rotary_scaling_factor",
    "yarn_correction_range_round_to_int",
    *yarn.DESTS.values(),
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_router_dtype",
    "moe_shared_expert_gate",
    "norm_topk_prob",
)


@feature.wrap(
    "megatron.training.checkpointing:load_args_from_checkpoint",
    "It restores nothing of MLA or YaRN, and only part of the router.",
    retire="It restores every setting of the model.",
)
def restore_settings(original: Callable, args: Any, *more: Any, **kwargs: Any) -> Any:
    result = original(args, *more, **kwargs)
    if not isinstance(result, tuple):  # There was nothing to load.
        return result
    saved = vars(result[1])
    is_yarn = saved.get("position_embedding_type") == "yarn"
    if is_yarn or saved.get("multi_latent_attention") or saved.get("num_experts"):
        untyped = getattr(args, "unset_flags", SETTINGS)  # A flag that was typed stands.
        vars(args).update({x: saved[x] for x in SETTINGS if x in saved and x in untyped})
    return result
