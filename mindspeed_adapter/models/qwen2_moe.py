"""Qwen2-MoE and Qwen1.5-MoE, whose shared expert has a gate."""

from argparse import Namespace
from functools import partial

from mindspeed_adapter.models import decoder, moe_converters, qwen
from mindspeed_adapter.models.weights import WeightMapping

EXPERTS = {
    **moe_converters.SIZES,
    "num_experts": "num_experts",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
}


def experts(args: Namespace) -> decoder.Weights:
    yield from decoder.renamed(decoder.experts(args), {"shared_experts": "shared_expert"})
    gate = {"mlp.shared_expert_gate.weight": (1, args.hidden_size)}
    yield WeightMapping("mlp.shared_experts.gate_weight", gate)


QWEN2_MOE = qwen.QWEN2.derive(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    config_mapping=EXPERTS | {"add_qkv_bias": "qkv_bias"},
    fixed={"add_qkv_bias": None, "moe_shared_expert_gate": True},
    converters=(*qwen.DENSE, *qwen.SPARSE),
    weights=partial(decoder.weights, experts=experts),
    aliases=("qwen2-moe",),
)
