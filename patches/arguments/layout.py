"""Parallel layouts and specs that cannot work are refused by flag name."""

import importlib
import inspect
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of, nearest_multiples

feature = Feature("layout", is_stock=True)

TP, PP, CP = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--context-parallel-size",
)
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"


@feature.check
def check_layout(args: Namespace) -> Iterator[str]:
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    cp = args.context_parallel_size
    if min(tp, pp, cp) < 1:
        yield f"{TP}, {PP} and {CP} must be at least 1."
        return
    replica = tp * pp * cp
    if args.world_size % replica:
        yield _wrong_world_size(args, f"{TP} {tp} x {PP} {pp} x {CP} {cp}", replica)
    elif args.micro_batch_size and not args.decrease_batch_size_if_needed:
        dp = args.world_size // replica
        by = f"--micro-batch-size {args.micro_batch_size} x {dp} data-parallel ranks"
        yield from _divides(args, "global_batch_size", args.micro_batch_size * dp, by)

    for name in ("num_attention_heads", "ffn_hidden_size", "padded_vocab_size"):
        yield from _divides(args, name, tp, f"{TP} {tp}")
    if args.sequence_parallel:
        yield from _divides(args, "seq_length", tp, f"{TP} {tp} under --sequence-parallel")
    groups = args.num_query_groups
    if args.group_query_attention and groups:
        yield from _divides(args, "num_attention_heads", groups, f"--num-query-groups {groups}")
        if tp % groups:  # Upstream lets several ranks share one group.
            yield from _divides(args, "num_query_groups", tp, f"{TP} {tp}")
    is_uneven = (
        args.decoder_first_pipeline_num_layers is not None
        or args.decoder_last_pipeline_num_layers is not None
        or args.pipeline_model_parallel_layout
        or args.hybrid_layer_pattern
        or getattr(args, "empty_slots", None)
        or getattr(args, "num_layer_list", None)
        or args.account_for_embedding_in_pipeline_split
        or args.account_for_loss_in_pipeline_split
    )
    if not is_uneven:
        yield from _divides(args, "num_layers", pp, f"{PP} {pp}")


@feature.check
def check_expert_layout(args: Namespace) -> Iterator[str]:
    tp, pp = args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    ep, etp = args.expert_model_parallel_size, args.expert_tensor_parallel_size
    if min(ep, 1 if etp is None else etp) < 1:
        yield f"{EP} and {ETP} must be at least 1."
        return
    if not args.num_experts:
        if ep > 1:
            yield f"{EP} {ep} needs --num-experts. Add it, or remove the flag."
        return
    if min(tp, pp) < 1:  # `check_layout` says so.
        return
    by_etp = f"{ETP} {etp}" if etp else f"{ETP} {tp} (by default, {TP})"
    etp = etp or tp
    if args.world_size % (replica := ep * etp * pp):
        yield _wrong_world_size(args, f"{EP} {ep} x {by_etp} x {PP} {pp}", replica)
    yield from _divides(args, "num_experts", ep, f"{EP} {ep}")
    width = "moe_ffn_hidden_size" if args.moe_ffn_hidden_size else "ffn_hidden_size"
    yield from _divides(args, width, etp, by_etp)
    yield from _divides(args, "moe_shared_expert_intermediate_size", tp, f"{TP} {tp}")
    if tp > 1 and not args.sequence_parallel and not args.skip_train:
        yield f"Experts train under {TP} {tp} only with --sequence-parallel. Add it."


def _wrong_world_size(args: Namespace, sizes: str, replica: int) -> str:
    return (
        f"{sizes} needs a multiple of {replica} ranks, but the world size is {args.world_size}. "
        "Launch more ranks, or lower those sizes."
    )


def _divides(args: Namespace, name: str, divisor: int, by: str) -> Iterator[str]:
    value = getattr(args, name)
    if value and value % divisor:
        yield (
            f"{flag_of(name)} {value} is not a multiple of {by}. "
            f"Use {nearest_multiples(value, divisor)}, or change the layout."
        )


@feature.translate
def resolve_mindspeed_spec(args: Namespace) -> None:
    from mindspeed_adapter.models.family import mindspeed_specs

    if args.spec and (module := mindspeed_specs().get(args.spec[0])):
        args.spec = [module, *args.spec[1:]]
        args.has_mindspeed_spec = True


@feature.check
def check_spec(args: Namespace) -> Iterator[str]:
    """Upstream only logs a spec that fails to import, and then trains its default layers."""
    from mindspeed_adapter.models.family import mindspeed_specs

    if args.spec is None:
        return
    example = "For a Llama, pass --spec mindspeed_adapter.specs.llama_spec layer_spec."
    given = f"--spec {' '.join(args.spec)}"
    if len(args.spec) != 2 or not all(part.isidentifier() for part in args.spec[0].split(".")):
        yield f"{given}: it takes a module and a name in it. {example}"
        return
    if args.spec[0].split(".")[0] == "mindspeed_llm":
        known = ", ".join(name.rpartition(".")[2] for name in mindspeed_specs())
        yield f"{given}: of MindSpeed-LLM's specs, the adapter has only {known}. {example}"
        return
    try:
        module = importlib.import_module(args.spec[0])
    except ImportError as error:
        yield f"{given}: the module does not import ({error}). {example}"
        return
    spec = getattr(module, args.spec[1], None)
    if spec is None:
        yield f"{given}: the module has no {args.spec[1]}. {example}"
    elif not _is_spec(spec):
        yield f"{given}: {args.spec[1]} is not a spec, or a function that builds one. {example}"


def _is_spec(value: Any) -> bool:
    from megatron.core.transformer import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    if isinstance(value, ModuleSpec | TransformerBlockSubmodules):
        return True
    try:
        signature = inspect.signature(value)
        signature.bind("config", **dict.fromkeys({"vp_stage"} & signature.parameters.keys()))
    except (TypeError, ValueError):
        return False
    return True
