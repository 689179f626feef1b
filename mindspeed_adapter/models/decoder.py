"""The weights of a transformer decoder, under the names that most families give them."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from mindspeed_adapter.models.weights import WeightMapping, in_layer, vocabulary

Weights = Iterator[WeightMapping]
Part = Callable[[Namespace], Iterable[WeightMapping]]
MLP_NORM = "post_attention_layernorm"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def norm(name: str, hf_name: str, size: int) -> WeightMapping:
    return WeightMapping(name, {f"{hf_name}.weight": (size,)})


def linear(
    name: str, outputs: dict[str, int], inputs: int, has_bias: bool, dim: int, **joining: Any
) -> Weights:
    """`outputs` are the Hugging Face layers that it joins, with their rows."""
    matrices = {f"{part}.weight": (rows, inputs) for part, rows in outputs.items()}
    yield WeightMapping(f"{name}.weight", matrices, dim, **joining)
    if has_bias:
        vectors = {f"{part}.bias": (rows,) for part, rows in outputs.items()}
        yield WeightMapping(f"{name}.bias", vectors, 0 if dim == 0 else None, **joining)


def attention(args: Namespace) -> Weights:
    hidden, head, groups = args.hidden_size, args.kv_channels, args.num_query_groups
    q, kv = args.num_attention_heads * head, groups * head
    qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
    yield norm("self_attention.linear_qkv.layer_norm_weight", "input_layernorm", hidden)
    yield from linear("self_attention.linear_qkv", qkv, hidden, args.add_qkv_bias, 0, groups=groups)
    out = {"self_attn.o_proj": hidden}
    yield from linear("self_attention.linear_proj", out, q, args.add_bias_linear, 1)
    for x in "qk" if args.qk_layernorm else "":
        yield norm(f"self_attention.{x}_layernorm.weight", f"self_attn.{x}_norm", head)


def glu(
    name: str, hf_name: str, hidden: int, width: int, bias: bool = False, names: tuple = PROJECTIONS
) -> Weights:
    gate, up, down = (f"{hf_name}.{each}" for each in names)
    first = {gate: width, up: width}
    yield from linear(f"{name}.linear_fc1", first, hidden, bias, 0, partition_sizes=(width, width))
    yield from linear(f"{name}.linear_fc2", {down: hidden}, width, bias, 1)


def mlp(args: Namespace, hf_norm: str = MLP_NORM) -> Weights:
    yield norm("mlp.linear_fc1.layer_norm_weight", hf_norm, args.hidden_size)
    yield from glu("mlp", "mlp", args.hidden_size, args.ffn_hidden_size, args.add_bias_linear)


def experts(args: Namespace, block: str = "mlp", names: tuple = PROJECTIONS) -> Weights:
    hidden, count, width = args.hidden_size, args.num_experts, args.moe_ffn_hidden_size
    yield norm("pre_mlp_layernorm.weight", MLP_NORM, hidden)
    yield WeightMapping("mlp.router.weight", {f"{block}.gate.weight": (count, hidden)})
    if args.moe_router_enable_expert_bias:
        bias = {f"{block}.gate.e_score_correction_bias": (count,)}
        yield WeightMapping("mlp.router.expert_bias", bias, is_float32=True)
    for expert in range(count):
        own, hf_name = f"local_experts.{expert}", f"{block}.experts.{expert}"
        for weight in glu(f"mlp.experts.{own}", hf_name, hidden, width, names=names):
            yield replace(weight, stack=(weight.name.replace(own, "experts"), (expert,), (count,)))
    if width := args.moe_shared_expert_intermediate_size:
        yield from glu("mlp.shared_experts", f"{block}.shared_experts", hidden, width, names=names)


def weights(
    args: Namespace, attention: Part = attention, mlp: Part = mlp, experts: Part = experts
) -> Weights:
    def layer(number: int) -> list[WeightMapping]:
        pattern = args.moe_layer_freq
        has_experts = args.num_experts and (pattern == 1 or pattern[number])
        return [*attention(args), *(experts if has_experts else mlp)(args)]

    # Hugging Face stores MTP layers after the others, each with a copy of both tables.
    first, hidden = getattr(args, "hf_num_layers", args.num_layers), args.hidden_size
    depths = [f"model.layers.{first + depth}" for depth in range(args.mtp_num_layers or 0)]
    inputs = tuple(f"{depth}.embed_tokens.weight" for depth in depths)
    outputs = tuple(f"{depth}.shared_head.head.weight" for depth in depths)
    embedding, *head = vocabulary(args, "model.embed_tokens.weight")

    yield replace(embedding, copies=inputs if head else inputs + outputs)
    for number in range(args.num_layers):
        yield from in_layer(args, number, layer(number))
    yield norm("decoder.final_layernorm.weight", "model.norm", hidden)
    yield from (replace(weight, copies=outputs) for weight in head)
    for depth, hf_name in enumerate(depths):
        for weight in (
            *(norm(f"{name}.weight", name, hidden) for name in ("enorm", "hnorm")),
            *linear("eh_proj", {"eh_proj": hidden}, 2 * hidden, False, 0),
            *(weight.within("transformer_layer") for weight in layer(args.num_layers - 1)),
            norm("final_layernorm.weight", "shared_head.norm", hidden),
        ):
            yield weight.within(f"mtp.layers.{depth}", hf_name)
