"""`--profile`: an Ascend trace on an NPU, and a torch trace on the CPU."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import OFF_CUDA, Feature
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.patching.swap import swapped

feature = Feature("profiler")

feature.flag("--profile", "An Ascend trace on an NPU, and a torch trace on the CPU.")
feature.flag("--profile-ranks", "`-1` means every rank, as does leaving it out.")
feature.flag("--profile-step-end", "The first iteration that is not traced. `-1` means none.")
feature.flag("--profile-save-path", "The folder for traces.", default="./profile_dir")
feature.flag(
    "--profile-level",
    "How much an NPU records. `level1` adds communication and AI Core metrics.",
    choices=("level_none", "level0", "level1", "level2"),
    default="level0",
)
feature.flag(
    "--profile-export-type", "The form of an NPU's trace.", choices=("text", "db"), default="text"
)
for _name, _note in {
    "--profile-with-cpu": "On an NPU, trace the host's operators too.",
    "--profile-record-shapes": "Record the shapes of operators' inputs.",
    "--profile-with-stack": "Record Python's call stack.",
    "--profile-with-memory": "Record allocations.",
    "--profile-data-simplification": "On an NPU, delete raw data once it is analysed.",
}.items():
    feature.toggle(_name, _note)


@feature.translate
def merge_profiler_flags(args: Any) -> None:
    if -1 in args.profile_ranks:
        args.profile_ranks = []
    if OFF_CUDA.holds():
        args.profile_record_shapes |= args.record_shapes or args.pytorch_profiler_collect_shapes
        args.profile_with_cpu |= args.use_pytorch_profiler
        args.use_pytorch_profiler = False
        args.profile_with_stack |= args.pytorch_profiler_collect_callstack


@feature.check
def check(args: Any) -> Iterator[str]:
    given = [x.name for x in feature.flags if x.parsing and getattr(args, x.dest) != x.default]
    if not args.profile:
        if given:  # Not an error: scripts keep these, and switch --profile on and off.
            log_rank_0(f"Without --profile nothing is traced, despite {', '.join(given)}.")
        return
    if not OFF_CUDA.holds():
        yield from (f"{x} is not read by Megatron's profilers for CUDA. Remove it." for x in given)
        return
    if args.skip_train:
        yield "--profile traces training iterations, and --skip-train has none. Remove one."
    if args.profile_step_start >= args.profile_step_end != -1:
        yield "--profile-step-end is the first iteration not traced. Set it above the start."
    if outside := [rank for rank in args.profile_ranks if not 0 <= rank < args.world_size]:
        yield f"--profile-ranks has {outside}. Choose from 0 to {args.world_size - 1}, or -1."


@feature.wrap(
    "megatron.training.training:train",
    "Its profilers are CUDA's, and torch's, which cannot see an NPU.",
    retire="Megatron takes a profiler from its caller.",
    when=OFF_CUDA,
)
def trace_iterations(original: Callable) -> Any:
    from megatron.training import get_args, training

    from mindspeed_adapter.platforms.tracing import tracing

    args = get_args()
    if not args.profile or args.rank not in (args.profile_ranks or [args.rank]):
        return original()
    with (
        tracing(args, training.train_step) as step,
        swapped(training, train_step=step),
        swapped(args, profile=False),
    ):
        return original()
