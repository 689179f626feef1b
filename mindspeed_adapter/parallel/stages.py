"""`--noop-layers`, `--num-layer-list` and DualPipeV's stages, as Megatron's pipeline layout."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import batched
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import flag_of

OTHER_LAYOUTS = """
    pipeline_model_parallel_layout decoder_first_pipeline_num_layers
    decoder_last_pipeline_num_layers account_for_embedding_in_pipeline_split
    account_for_loss_in_pipeline_split
""".split()  # noqa: SIM905

DUALPIPEV = "--schedules-method dualpipev"
VIRTUAL = ("num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank")


def _stage_sizes(args: Namespace) -> list[int]:
    """The real layers of each stage, virtual ones included, in the model's order."""
    empty, layers = args.empty_slots or [], args.num_layers or 0
    is_v, pp = args.schedules_method, args.pipeline_model_parallel_size
    name = DUALPIPEV if is_v else "--noop-layers" if empty else "--num-layer-list"
    others = [*OTHER_LAYOUTS, *["num_layer_list"] * bool(empty or is_v)]
    others += VIRTUAL if is_v or not empty else ()
    if given := [flag_of(dest) for dest in others if getattr(args, dest)]:
        raise AdapterError(f"{name} and {given[0]} both lay out the pipeline. Pass only one.")
    if not empty and not is_v:
        if len(args.num_layer_list) != pp or sum(args.num_layer_list) != layers:
            raise AdapterError(
                f"{name} needs a number for each of the {pp} pipeline stages, and they must add "
                f"up to --num-layers {layers}."
            )
        return args.num_layer_list
    slots = layers + len(empty)
    if layers < 1 or max(empty, default=0) >= slots or len(set(empty)) < len(empty):
        raise AdapterError(
            f"--noop-layers takes some of the places 0 to {slots - 1}, each at most once."
        )
    each, chunks = (getattr(args, dest) for dest in VIRTUAL)
    if each and chunks:
        raise AdapterError(f"{name} takes only one of the two flags for virtual stages.")
    step = pp * (2 if is_v else each or chunks or 1)
    if step < 1 or slots % step:
        raise AdapterError(
            f"With {name}, --num-layers is {slots}, and this pipeline needs a multiple of {step}. "
            "Add empty places with --noop-layers, or remove some."
        )
    stages = batched(range(slots), each or slots // step)
    return [sum(slot not in empty for slot in stage) for stage in stages]


def _is_asked(args: Namespace) -> bool:
    is_v = args.schedules_method and not args.pipeline_model_parallel_layout
    return bool(args.empty_slots or args.num_layer_list or is_v)


def to_upstream_layout(args: Namespace) -> None:
    drop_noop_layers(vars(args))
    vars(args).setdefault("empty_slots", None)
    if not _is_asked(args):
        return
    try:
        sizes = args.stage_sizes = _stage_sizes(args)
    except AdapterError:  # `check_stages` reports it, with the other problems.
        return
    if len(sizes) > 1:
        layers = "|".join("t" * size for size in sizes)
        args.pipeline_model_parallel_layout = f"E{layers}{'m' * (args.mtp_num_layers or 0)}L"
    vars(args).update(dict.fromkeys(("empty_slots", "num_layer_list", *VIRTUAL)))


def check_stages(args: Namespace) -> Iterator[str]:
    if _is_asked(args):
        try:
            _stage_sizes(args)
        except AdapterError as error:
            yield str(error)
    sizes, pp = getattr(args, "stage_sizes", []), args.pipeline_model_parallel_size
    # Megatron would save such a rank's checkpoint, and fail to load it.
    middle = [sizes[rank::pp] for rank in range(1, pp - 1)]
    if args.schedules_method:
        middle = [[sizes[rank], sizes[-1 - rank]] for rank in range(1, len(sizes) // 2)]
    if sizes and not all(map(any, middle)):
        yield "A middle pipeline rank would have no layer. Give it one, or use fewer ranks."
    elif 0 in sizes and args.lora_target_modules:
        yield "Under LoRA, a pipeline stage with no layer has nothing to train. Give it one."


def drop_noop_layers(arguments: dict[str, Any]) -> None:
    """Make a run's or a checkpoint's arguments count real layers. The gaps go to `empty_slots`."""
    if not (given := arguments.get("noop_layers")):
        return
    empty = sorted(map(int, given.split(",") if isinstance(given, str) else given))
    arguments.update(noop_layers=None, empty_slots=empty)
    if (dense := arguments.get("first_k_dense_replace") or 0) > 0:
        arguments["first_k_dense_replace"] = dense - sum(slot < dense for slot in empty)
    if not (slots := arguments.get("num_layers")):
        return
    arguments["num_layers"] = slots - len(empty)
    pattern = arguments.get("moe_layer_freq")
    if isinstance(pattern, int) and pattern > 1:
        pattern = [int(slot % pattern == 0) for slot in range(slots)]
    if isinstance(pattern, list) and len(pattern) == slots:
        arguments["moe_layer_freq"] = [x for slot, x in enumerate(pattern) if slot not in empty]
