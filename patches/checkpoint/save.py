"""The tracker never names a checkpoint that is not whole, on any node."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mindspeed_adapter import features
from mindspeed_adapter.features import OFF_CUDA, Feature

feature = Feature("checkpoint-save")

feature.flag(
    "--save-retain-interval", "A checkpoint is deleted only once the next is whole on every node."
)
feature.flag(
    "--async-save",
    "A thread writes the checkpoint, with no further flag. It needs `--ckpt-format torch_dist`.",
)
for _flag in (
    "--use-persistent-ckpt-worker",
    "--async-strategy",
    "--async-ckpt-cpu-priority",
    "--async-ckpt-io-priority",
    "--async-ckpt-use-cpu-shm",
):
    feature.flag(_flag, "The writer is always a thread of its rank.", status="no-effect")
feature.flag("--ckpt-assume-constant-structure", "Each save is planned anew.", status="no-effect")


@feature.translate
def take_over_async_save(args: Namespace) -> None:
    """Megatron's own writer needs CUDA or NVIDIA's package, so it is told to save at once."""
    is_upstreams = args.enable_msc or args.non_persistent_ckpt_type == "local"
    is_ours = args.ckpt_format == "torch_dist" and not (is_upstreams or args.logits_save_dir)
    if vars(args).setdefault("saves_in_background", args.async_save and is_ours):
        args.async_save = args.use_persistent_ckpt_worker = False
    if not args.async_save:  # A load would ask for that package's reader too.
        args.ckpt_assume_constant_structure = False


@feature.check
def check_async_save(args: Namespace) -> Iterator[str]:
    if args.async_save and args.ckpt_format == "torch":
        yield (
            "--async-save cannot write --ckpt-format torch. Pass --ckpt-format torch_dist, "
            "which still loads `torch` checkpoints, or remove --async-save."
        )
    elif args.async_save and OFF_CUDA.holds():
        yield (
            "With --enable-msc, --logits-save-dir or a local checkpoint, --async-save is NVIDIA's "
            "writer, which needs CUDA. Remove one of the two."
        )


@feature.check
def check_save_folder(args: Namespace) -> Iterator[str]:
    if args.save and not args.enable_msc and not features.dry_run:
        path = Path(args.save).absolute()
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            yield f"--save {args.save}: {nearest} is not a writable folder. Choose another."


@feature.wrap(
    "megatron.training.checkpointing:save_checkpoint",
    "It overwrites the checkpoint and the tracker in place, flushes neither, and writes the "
    "tracker on one node only.",
    retire="Megatron saves atomically, on each node.",
)
def save_atomically(
    original: Callable,
    iteration: int,
    model: Any,
    optimizer: Any,
    non_persistent_ckpt: bool,
    release: bool,
    save: str | None = None,
    on_saved: Callable | None = None,
) -> None:
    from megatron.training import get_args

    from mindspeed_adapter.checkpoints.folder import RELEASE
    from mindspeed_adapter.checkpoints.resume import record_layout
    from mindspeed_adapter.checkpoints.saving import finish, require_finite, saving
    from mindspeed_adapter.hf import on_save
    from mindspeed_adapter.optim.build import fill_state

    finish(blocking=True)  # The save before this one is good, even if this one is not.
    on_save.finish()
    require_finite(model, iteration)
    for each in getattr(optimizer, "chained_optimizers", ()):  # Every step so far may be skipped.
        fill_state(each.optimizer)
    record_layout(model, args := get_args())
    is_local = non_persistent_ckpt and args.non_persistent_ckpt_type != "global"
    if args.enable_msc or args.async_save or is_local:
        return original()  # Other libraries store these.
    with saving(args, save, RELEASE if release else iteration, non_persistent_ckpt) as staging:
        staging.reports += [on_saved] if on_saved else []
        if getattr(args, "enable_mg2hf_convert", False) and not non_persistent_ckpt:
            staging.reports.append(partial(on_save.start, args, staging.final, iteration))
        changes: dict[str, Any] = {"save": str(staging.path)} if save else {}
        original(**changes | ({"on_saved": None} if on_saved else {}))


@feature.wrap(
    "megatron.training.async_utils:maybe_finalize_async_save",
    "Its background writer needs CUDA or NVIDIA's package. The adapter's is a thread.",
    retire="Megatron has a background writer that needs neither.",
)
def publish_when_written(original: Callable, blocking: bool) -> None:
    from mindspeed_adapter.checkpoints.saving import finish

    finish(blocking)
    original()
