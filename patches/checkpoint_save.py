"""The tracker never names a checkpoint that is not whole, on any node."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patches.feature import Feature
from mindspeed_adapter.patching.signatures import by_name
from mindspeed_adapter.patching.swap import swapped

feature = Feature("checkpoint-save")

feature.flag(
    "--save-retain-interval", "A checkpoint is deleted only once the next is whole on every node."
)


@feature.check
def check_save_folder(args: Namespace) -> Iterator[str]:
    if args.save and not args.enable_msc:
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
def save_atomically(original: Callable, iteration: int, *more: Any, **kwargs: Any) -> None:
    import torch
    from megatron.training import async_utils, checkpointing, get_args

    from mindspeed_adapter.checkpoints.draft import Draft
    from mindspeed_adapter.checkpoints.folder import RELEASE

    args = get_args()
    given = by_name(original, iteration, *more, **kwargs)
    root, retain = args.save, args.save_retain_interval
    is_temporary = given.get("non_persistent_ckpt")
    if args.enable_msc or (is_temporary and args.non_persistent_ckpt_type != "global"):
        return original(iteration, *more, **kwargs)  # Other libraries store these.
    if is_temporary:
        root = args.non_persistent_global_ckpt_dir or os.path.join(root, "non_persistent")
        retain = 0
    # One save at a time, so that host memory holds one copy however slow the disk is.
    async_utils.maybe_finalize_async_save(blocking=True)
    draft = Draft(Path(root), RELEASE if given.get("release") else iteration)

    def in_draft(name: Callable, folder: str, *more: Any, **kwargs: Any) -> str:
        return name(str(draft.path) if folder == root else folder, *more, **kwargs)

    def schedule(request: Any) -> None:
        steps = list(request.finalize_fns)

        def finalize() -> None:
            with _publishing(draft, retain):
                for step in steps:
                    step()

        request.finalize_fns[:] = [finalize] if steps else []
        async_utils.schedule_async_save(request)

    with ExitStack() as stack:
        if not args.async_save:
            stack.enter_context(_publishing(draft, retain))
        if not args.use_dist_ckpt and not is_temporary:
            stack.enter_context(swapped(torch, save=draft.write_file))
        names = ("get_checkpoint_name", "get_checkpoint_tracker_filename")
        with swapped(
            checkpointing,
            **{name: partial(in_draft, getattr(checkpointing, name)) for name in names},
            schedule_async_save=schedule,
            cleanup_old_non_persistent_checkpoint=lambda *args, **kwargs: None,
        ):
            original(iteration, *more, **kwargs)


@contextmanager
def _publishing(draft: Any, retain_interval: int | None) -> Iterator[None]:
    """Publish the draft after the block, and hold back Megatron's reports of success until then."""
    from megatron.training import checkpointing, wandb_utils

    from mindspeed_adapter.checkpoints.draft import FAILURE

    say, upload = checkpointing.print_rank_0, wandb_utils.on_save_checkpoint_success
    held: list[Callable] = []

    def hold_success(message: str) -> None:
        if "successfully saved" in message:
            held.append(partial(say, message))
        else:
            say(message)

    def hold_upload(*values: Any) -> None:
        old, new = str(draft.path), str(draft.root)
        held.append(
            partial(upload, *(v.replace(old, new) if type(v) is str else v for v in values))
        )

    try:
        with (
            swapped(checkpointing, print_rank_0=hold_success),
            swapped(wandb_utils, on_save_checkpoint_success=hold_upload),
        ):
            yield
    except OSError as error:
        raise AdapterError(FAILURE.format(error)) from error
    draft.publish(retain_interval)
    for report in held:
        report()
