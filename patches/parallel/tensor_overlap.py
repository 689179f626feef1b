"""Tensor-parallel collectives hidden behind the matmuls next to them."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE, Feature
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.patching.swap import swapped

feature = Feature("tensor-overlap", retire="`--tp-comm-overlap` works without Transformer Engine.")

LAYERS = "megatron.core.tensor_parallel.layers"
COC = "--use-ascend-coc"
OVERLAPS_2D = (
    "--enable-overlap-ag-with-matmul",
    "--enable-overlap-matmul-with-rs",
    "--enable-backward-overlap-ag-with-matmul",
)

feature.toggle(
    COC,
    "Split each tensor-parallel matmul into chunks of tokens, and compute one while others are "
    "sent.",
    config="model",
)
feature.flag("--coc-parallel-num", "The number of chunks, by default 4.", config="model", type=int)
feature.flag(
    "--coc-mode",
    f"0 and 1, MindSpeed's unchunked forms, switch `{COC}` off. -1 and 2 leave it on.",
    type=int,
    choices=(-1, 0, 1, 2),
    default=-1,
)
feature.toggle(
    "--coc-fused-kernel",
    f"It chooses MindSpeed's kernel for `{COC}`. The chunks here are ordinary matmuls.",
    status="no-effect",
)
feature.toggle(
    "--use-ascend-mc2",
    "Under sequence parallelism, one NPU kernel does a matmul and its collective. Elsewhere, and "
    f"outside the kernels' limits, it is `{COC}`.",
    config="model",
)
feature.toggle(
    "--mla-up-proj-tp-overlap",
    f"`{COC}`, which covers MLA's up-projections and the other layers.",
    status="alias",
)
feature.toggle(
    "--tp-2d",
    "`--sequence-parallel` over all TP ranks. Results, and each rank's share of the weights, are "
    "those of 2D tensor parallelism. Its collectives span the whole group, and so send more.",
    status="alias",
)
for _flag in ("--tp-x", "--tp-y"):
    feature.flag(
        _flag, "Their product must be the TP size.", status="no-effect", type=int, default=1
    )
for _flag in OVERLAPS_2D:
    feature.toggle(_flag, f"`{COC}`.", status="alias", dest="use_ascend_coc")


def _is_asked(settings: Any) -> bool:
    """A `ModelParallelConfig` has neither field."""
    return any(getattr(settings, name, False) for name in ("use_ascend_coc", "use_ascend_mc2"))


@feature.translate
def follow_coc_synonyms(args: Namespace) -> None:
    args.use_ascend_coc |= args.mla_up_proj_tp_overlap
    if args.tp_2d:
        log_rank_0("--tp-2d runs as --sequence-parallel, in one dimension.")
        args.sequence_parallel = True
    if args.use_ascend_coc and args.coc_mode in (0, 1):
        log_rank_0(f"--coc-mode {args.coc_mode} switches {COC} off.")
        args.use_ascend_coc, args.coc_parallel_num = False, None
    elif _is_asked(args) and args.tensor_model_parallel_size == 1:
        log_rank_0(f"{COC} has nothing to hide at --tensor-model-parallel-size 1.")


@feature.check
def check_2d(args: Namespace) -> Iterator[str]:
    if args.tp_x * args.tp_y != (args.tensor_model_parallel_size if args.tp_2d else 1):
        yield "--tp-x and --tp-y need --tp-2d, and their product must be the TP size."


@feature.check
@feature.check_config
def check_overlap(settings: Any) -> Iterator[str]:
    chunks = settings.coc_parallel_num
    if chunks is not None and chunks < 1:
        yield "--coc-parallel-num must be at least 1."
    if not _is_asked(settings):
        if (chunks or 1) > 1 or getattr(settings, "coc_mode", None) == 2:
            yield f"--coc-parallel-num and --coc-mode would have no effect. Add {COC}."
    elif not WITHOUT_TE.holds():
        yield f"{COC} does not work beside Transformer Engine. Use --tp-comm-overlap."
    elif getattr(settings, "enable_autocast", False):
        yield f"{COC} does not work with enable_autocast. Use --bf16."


def _overlaps(linear: Any) -> bool:
    # The dispatcher moves the experts' tokens, and the chunked loss brings a matmul of its own.
    return (
        _is_asked(linear.config)
        and linear.tp_group.size() > 1
        and not linear.explicit_expert_comm
        and "_forward_impl" not in vars(linear)
    )


@feature.wrap(
    f"{LAYERS}:ColumnParallelLinear.forward",
    "It gathers the whole sequence before its matmul starts.",
)
def overlap_column(original: Callable, self: Any) -> Any:
    if not (_overlaps(self) and (self.sequence_parallel or self.allreduce_dgrad)):
        return original()
    from mindspeed_adapter.layers.overlapped_linear import column

    with swapped(self, _forward_impl=partial(column, self)):
        return original()


@feature.wrap(
    f"{LAYERS}:RowParallelLinear.forward",
    "It ends its matmul before it starts to sum over the ranks.",
)
def overlap_row(original: Callable, self: Any, input_: Any) -> Any:
    if not (_overlaps(self) and self.input_is_parallel):
        return original()
    from mindspeed_adapter.layers.overlapped_linear import row

    return row(self, input_)
