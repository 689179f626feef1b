"""DeepSeek-V2 and V2-Lite: V3's layer, with softmax scores and no expert bias."""

from argparse import Namespace
from typing import Any

from mindspeed_adapter.models import converters, deepseek, moe_converters
from mindspeed_adapter.models.family import Converter

GROUPED = "group_limited_greedy"


def _groups_from_hf(config: Any) -> dict[str, Any]:
    converters.require("topk_method", config.topk_method, "greedy", GROUPED)
    return moe_converters.groups(config, best=1) if config.topk_method == GROUPED else {}


def _groups_to_hf(args: Namespace) -> dict[str, Any]:
    return {
        "topk_method": GROUPED if args.moe_router_num_groups else "greedy",
        "n_group": args.moe_router_num_groups or 1,
        "topk_group": args.moe_router_group_topk or 1,
    }


DEEPSEEK_V2 = deepseek.DEEPSEEK_V3.derive(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    fixed={
        "moe_router_score_function": None,
        "moe_router_enable_expert_bias": None,
        "moe_router_pre_softmax": True,
    },
    converters=(
        *(*deepseek.LATENT, converters.SILU, moe_converters.layers(), moe_converters.scaling()),
        Converter(_groups_from_hf, _groups_to_hf),
        converters.only("mlp_bias", False),
        # DeepSeek's code reads these two, and transformers does not.
        converters.only("norm_topk_prob", False),
        converters.only("scoring_func", "softmax"),
    ),
    engine_entries=lambda _: {"moe_layer_freq": 1},
    remote_class="modeling_deepseek.DeepseekV2ForCausalLM",
    aliases=("deepseek2", "deepseek2-lite"),
)
