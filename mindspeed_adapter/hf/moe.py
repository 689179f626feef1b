"""The tables of the families with experts and grouped queries: Mixtral, Qwen3-MoE, GLM-4 MoE."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from mindspeed_adapter.hf import llama, moe_options, options
from mindspeed_adapter.hf.table import Family, Option, Weight, in_layer

Part = Callable[[Namespace], Iterable[Weight]]
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def experts(s: Namespace, block: str = "mlp", names: tuple = PROJECTIONS) -> Iterator[Weight]:
    hidden, count = s.hidden_size, s.num_experts

    def swiglu(ours: str, theirs: str, width: int) -> Iterator[Weight]:
        gate, up, down = (f"{block}.{theirs}.{name}.weight" for name in names)
        first = dict.fromkeys((gate, up), (width, hidden))
        yield Weight(f"mlp.{ours}.linear_fc1.weight", first, cut=0, blocks=(width, width))
        yield Weight(f"mlp.{ours}.linear_fc2.weight", {down: (hidden, width)}, cut=1)

    yield Weight("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (hidden,)})
    yield Weight("mlp.router.weight", {f"{block}.gate.weight": (count, hidden)})
    if s.moe_router_enable_expert_bias:
        bias = {f"{block}.gate.e_score_correction_bias": (count,)}
        yield Weight("mlp.router.expert_bias", bias, is_float32=True)
    for expert in range(count):
        own = f"local_experts.{expert}"
        for weight in swiglu(f"experts.{own}", f"experts.{expert}", s.moe_ffn_hidden_size):
            yield replace(weight, stack=(weight.name.replace(own, "experts"), (expert,), (count,)))
    if width := s.moe_shared_expert_intermediate_size:
        yield from swiglu("shared_experts", "shared_experts", width)


def weights(
    s: Namespace, attention: Part = llama.attention, experts: Part = experts
) -> Iterator[Weight]:
    def layer(number: int) -> list[Weight]:
        is_dense = s.moe_layer_freq != 1 and not s.moe_layer_freq[number]
        return [*attention(s), *(llama.mlp if is_dense else experts)(s)]

    # Multi-token prediction is published as further layers, each with a copy of both tables.
    first = getattr(s, "published_layers", s.num_layers)
    depths = [f"model.layers.{first + depth}" for depth in range(s.mtp_num_layers or 0)]
    inputs = tuple(f"{depth}.embed_tokens.weight" for depth in depths)
    outputs = tuple(f"{depth}.shared_head.head.weight" for depth in depths)
    embedding, norm, *head = llama.weights(Namespace(**vars(s) | {"num_layers": 0}))

    yield replace(embedding, copies=inputs if head else inputs + outputs)
    for number in range(s.num_layers):
        yield from in_layer(s, number, layer(number))
    yield norm
    yield from (replace(weight, copies=outputs) for weight in head)
    for depth, theirs in enumerate(depths):
        for weight in _prediction(s.hidden_size, layer(s.num_layers - 1)):
            yield weight.within(f"mtp.layers.{depth}", theirs)


def _prediction(hidden: int, layer: list[Weight]) -> Iterator[Weight]:
    yield Weight("enorm.weight", {"enorm.weight": (hidden,)})
    yield Weight("hnorm.weight", {"hnorm.weight": (hidden,)})
    yield Weight("eh_proj.weight", {"eh_proj.weight": (hidden, 2 * hidden)}, cut=0)
    yield from (weight.within("transformer_layer") for weight in layer)
    yield Weight("final_layernorm.weight", {"shared_head.norm.weight": (hidden,)})


def without(entries: Any, *names: str) -> dict[str, Any]:
    return {name: x for name, x in entries.items() if name not in names}


def _qwen_window_config(s: Namespace) -> dict[str, Any]:
    return options.WINDOW.config(s) | {"use_sliding_window": bool(s.window_size)}


COPIED = {**llama.LLAMA.copied, "moe_router_topk": "num_experts_per_tok"}
FIXED = {
    **llama.MISTRAL.fixed,
    "moe_apply_probs_on_input": False,
    "moe_latent_size": None,
    "moe_shared_expert_gate": False,
    "mtp_use_repeated_layer": False,
}
SOFTMAX = {
    "moe_router_enable_expert_bias": False,
    "moe_router_group_topk": None,
    "moe_router_num_groups": None,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_shared_expert_intermediate_size": None,
}

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    aliases=(),
    copied=without(COPIED, "ffn_hidden_size")
    | {"num_experts": "num_local_experts", "moe_ffn_hidden_size": "intermediate_size"},
    fixed=without(FIXED, "num_experts") | SOFTMAX | {"moe_layer_freq": 1},
    options=(
        *llama.SHARED,
        options.WINDOW,
        moe_options.MIXTRAL_ROUTER,
        options.only("router_jitter_noise", 0.0),
    ),
    weights=partial(
        weights, experts=partial(experts, block="block_sparse_moe", names=("w1", "w3", "w2"))
    ),
    ignored=llama.LLAMA.ignored,
)
QWEN3_MOE = replace(
    MIXTRAL,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    aliases=("qwen3-moe",),
    copied=COPIED | {"num_experts": "num_experts", "moe_ffn_hidden_size": "moe_intermediate_size"},
    fixed=without(MIXTRAL.fixed, "moe_layer_freq") | {"qk_layernorm": True},
    options=(
        *llama.SHARED,
        Option(options.WINDOW.settings, _qwen_window_config),
        moe_options.QWEN_ROUTER,
        moe_options.QWEN_LAYERS,
        options.only("attention_bias", False),
    ),
    weights=weights,
)
GLM4_MOE = replace(
    QWEN3_MOE,
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    aliases=("glm45", "glm45-air", "glm45-moe"),
    copied={
        **QWEN3_MOE.copied,
        "num_experts": "n_routed_experts",
        "add_qkv_bias": "attention_bias",
        "qk_layernorm": "use_qk_norm",
    },
    fixed=without(FIXED, "num_experts", "add_qkv_bias", "qk_layernorm")
    | {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
    options=(
        options.PARTIAL_ROPE,
        options.HEAD_SIZE,
        options.TIED,
        options.SILU,
        options.NO_WINDOW,
        *moe_options.DEEPSEEK_EXPERTS,
    ),
    defaults={"moe_router_dtype": "fp32"},
)
