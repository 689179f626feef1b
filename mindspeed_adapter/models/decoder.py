"""The weights of a transformer decoder, under the names that most families give them."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from mindspeed_adapter.models.weights import WeightMapping, in_layer, runs, vocabulary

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


def fused(weights: Iterable[WeightMapping], **names: str) -> Weights:
    """`q_proj="qkv_proj"`: what joins `q_proj` and others is that one layer in Hugging Face."""
    for weight in weights:
        *path, module, kind = next(iter(weight.parts)).split(".")
        if module in names:
            rows = {name: shape[0] for name, shape in weight.parts.items()}
            name = ".".join((*path, names[module], kind))
            weight = replace(weight, views=runs(name, rows, 1, *weight.shape[1:]))
        yield weight


def renamed(weights: Iterable[WeightMapping], names: dict[str, str]) -> Weights:
    """With those pieces of Hugging Face's names replaced, in order."""
    rename = partial(reduce, lambda name, pair: name.replace(*pair), names.items())
    return (weight.renamed(rename) for weight in weights)


def attention(args: Namespace) -> Weights:
    hidden, head, groups = args.hidden_size, args.kv_channels, args.num_query_groups
    q, kv = args.num_attention_heads * head, groups * head
    # Each head's gate follows its query in Hugging Face's tensor.
    own = dict.fromkeys(("query", "gate") if args.attention_output_gate else ("q_proj",), q)
    qkv = {f"self_attn.{name}": x for name, x in (own | {"k_proj": kv, "v_proj": kv}).items()}
    gated = {f"self_attn.{name}.weight": q for name in own if name != "q_proj"}
    views = runs("self_attn.q_proj.weight", gated, args.num_attention_heads, hidden)
    yield norm("self_attention.linear_qkv.layer_norm_weight", "input_layernorm", hidden)
    yield from linear(
        "self_attention.linear_qkv", qkv, hidden, args.add_qkv_bias, 0, groups=groups, views=views
    )
    out = {"self_attn.o_proj": hidden}
    yield from linear("self_attention.linear_proj", out, q, args.add_bias_linear, 1)
    for x in "qk" if args.qk_layernorm else "":
        yield norm(f"self_attention.{x}_layernorm.weight", f"self_attn.{x}_norm", head)
    if args.softmax_type == "learnable":
        sinks = {"self_attn.sinks": (args.num_attention_heads,)}
        yield WeightMapping("self_attention.core_attention.softmax_offset", sinks, 0)


def glu(
    name: str, hf_name: str, hidden: int, width: int, bias: bool = False, names: tuple = PROJECTIONS
) -> Weights:
    """With only two `names`, the MLP has no gate."""
    *first, down = (f"{hf_name}.{each}" for each in names)
    rows, sizes = dict.fromkeys(first, width), (width, width) * (len(first) - 1)
    yield from linear(f"{name}.linear_fc1", rows, hidden, bias, 0, partition_sizes=sizes)
    yield from linear(f"{name}.linear_fc2", {down: hidden}, width, bias, 1)


def mlp(args: Namespace, hf_norm: str = MLP_NORM, names: tuple = PROJECTIONS) -> Weights:
    yield norm("mlp.linear_fc1.layer_norm_weight", hf_norm, args.hidden_size)
    yield from glu(
        "mlp", "mlp", args.hidden_size, args.ffn_hidden_size, args.add_bias_linear, names
    )


def experts(args: Namespace, block: str = "mlp", names: tuple = PROJECTIONS) -> Weights:
    hidden, count, width = args.hidden_size, args.num_experts, args.moe_ffn_hidden_size
    yield norm("pre_mlp_layernorm.weight", MLP_NORM, hidden)
    choices, inputs = count + (args.num_zero_experts or 0), args.moe_latent_size or hidden
    yield WeightMapping("mlp.router.weight", {f"{block}.gate.weight": (choices, hidden)})
    if args.moe_router_enable_expert_bias:
        bias = {f"{block}.gate.e_score_correction_bias": (choices,)}
        yield WeightMapping("mlp.router.expert_bias", bias, is_float32=True)
    for expert in range(count):
        own, hf_name = f"local_experts.{expert}", f"{block}.experts.{expert}"
        for weight in glu(
            f"mlp.experts.{own}", hf_name, inputs, width, args.add_bias_linear, names
        ):
            yield replace(weight, stack=(weight.name.replace(own, "experts"), (expert,), (count,)))
    for name, shape in {"fc1": (inputs, hidden), "fc2": (hidden, inputs)}.items():
        if args.moe_latent_size:
            own = f"{name}_latent_proj.weight"
            yield WeightMapping(f"mlp.{own}", {f"{block}.{own}": shape})
    if width := args.moe_shared_expert_intermediate_size:
        yield from glu("mlp.shared_experts", f"{block}.shared_experts", hidden, width, names=names)


def weights(
    args: Namespace, attention: Part = attention, mlp: Part = mlp, experts: Part = experts
) -> Weights:
    """A part gets `args.layer`: its layer's index, or None in a prediction layer."""

    def layer(number: int | None) -> list[WeightMapping]:
        pattern, own = args.moe_layer_freq, Namespace(**vars(args) | {"layer": number})
        last = args.num_layers - 1
        has_experts = args.num_experts and (
            pattern == 1 or pattern[last if number is None else number]
        )
        return [*attention(own), *(experts if has_experts else mlp)(own)]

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
            *(weight.within("transformer_layer") for weight in layer(None)),
            norm("final_layernorm.weight", "shared_head.norm", hidden),
        ):
            yield weight.within(f"mtp.layers.{depth}", hf_name)
