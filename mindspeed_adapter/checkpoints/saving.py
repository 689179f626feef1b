"""One save: Megatron writes into a staging directory, which is published when it is complete."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron.core.dist_checkpointing.validation import save_integrity_manifest
from megatron.training import checkpointing

from mindspeed_adapter.checkpoints.ranks import raise_on_all_ranks
from mindspeed_adapter.checkpoints.staging import FAILURE, StagingDirectory
from mindspeed_adapter.checkpoints.writer import ShardWriter
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patching.swap import swapped

# The save under way. There is one at a time, so that host memory holds one copy.
staging: StagingDirectory | None = None


@contextmanager
def saving(
    args: Namespace, root: str | None, iteration: int, is_temporary: bool
) -> Iterator[StagingDirectory]:
    """Around Megatron's `save_checkpoint`. A collective."""
    global staging
    root, retain_interval = root or args.save, args.save_retain_interval
    if is_temporary:
        root = args.non_persistent_global_ckpt_dir or os.path.join(root, "non_persistent")
        retain_interval = 0
    new = staging = StagingDirectory(Path(root), iteration, retain_interval)
    in_background = getattr(args, "saves_in_background", False) and not args.ckpt_convert_format
    new.needs_manifest, show = args.verify_integrity, checkpointing.print_rank_0

    def write(strategy: Any, sharded_state_dict: dict, checkpoint_dir: str) -> None:
        new.writer = ShardWriter(checkpoint_dir, in_background)
        new.writer.start(sharded_state_dict, strategy.keep_only_main_replica)

    def hold_success(message: str) -> None:
        report = partial(show, message.replace(str(new.path), str(new.root)))
        new.reports.append(report) if "successfully saved" in message else report()

    folders = {"non_persistent_global_ckpt_dir" if is_temporary else "save": str(new.path)}
    try:
        with ExitStack() as stack:
            stack.enter_context(swapped(args, **folders, verify_integrity=False))
            stack.enter_context(swapped(checkpointing, print_rank_0=hold_success))
            stack.enter_context(swapped(TorchDistSaveShardedStrategy, save=write))
            stack.enter_context(swapped(torch, save=new.write_file))
            yield new
    except BaseException as error:
        staging = None
        if isinstance(error, OSError):
            raise AdapterError(FAILURE.format(error)) from error
        raise
    if not in_background:
        finish(blocking=True)


def require_finite(chunks: list, iteration: int) -> None:
    """Saving a run that has diverged would replace, or prune, its last good checkpoint."""
    parameters = [x.detach() for chunk in chunks for x in chunk.parameters() if x.requires_grad]
    with raise_on_all_ranks():
        if parameters and not torch.stack([x.isfinite().all() for x in parameters]).all():
            raise AdapterError(
                f"The weights are NaN or infinite at iteration {iteration}, so they are not saved. "
                "Earlier checkpoints are intact. Resume with a lower --lr."
            )


def finish(blocking: bool) -> None:
    """Publish the save under way, if every rank has written its part. A collective."""
    global staging
    if staging is None or (staging.writer and not staging.writer.is_done(blocking)):
        return
    done, staging = staging, None
    if done.writer:
        done.writer.write_index()
        with raise_on_all_ranks(FAILURE):
            if done.needs_manifest and torch.distributed.get_rank() == 0:
                save_integrity_manifest(str(done.written))
    done.publish()
