"""A checkpoint is written to a hidden folder, and gets its name only once it is whole."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_adapter.checkpoints import folder as folders
from mindspeed_adapter.checkpoints.ranks import raise_on_all_ranks
from mindspeed_adapter.checkpoints.transfer import fetch
from mindspeed_adapter.data.disk import atomic_file, publish
from mindspeed_adapter.data.nodes import has_shared_storage, is_first_on_node
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger, script_flag

PREFIX = ".saving_"
FAILURE = (
    "The checkpoint could not be saved ({}). Earlier checkpoints are intact. "
    "Check the space and the permissions of the --save folder on every node, and resume."
)


class StagingDirectory:
    """One save into `root`. Making one and publishing it are collectives.

    The checkpoint before it is deleted unless it is a multiple of `retain_interval`, or that is
    None. With 0 it is always deleted.
    """

    def __init__(self, root: Path, iteration: int, retain_interval: int | None) -> None:
        self.root, self.iteration, self.retain_interval = root, iteration, retain_interval
        self.reports: list[Callable[[], Any]] = []  # Of success, so they wait until it is one.
        self.final = folders.iteration_folder(root, iteration)
        self.path = root / f"{PREFIX}{self.final.name}"
        self.written = self.path / self.final.name
        self.error: Exception | None = None
        self.save, self.needs_manifest = torch.save, False
        self.writer: Any = None  # Of the shards, in the `torch_dist` format.
        if has_shared_storage():
            is_first = not dist.is_initialized() or dist.get_rank() == 0
        else:
            is_first = is_first_on_node()
        with raise_on_all_ranks(FAILURE):
            for abandoned in root.glob(f"{PREFIX}*") if is_first else ():
                shutil.rmtree(abandoned, ignore_errors=True)
        # Nodes may share the folder whatever the flag says. Then the one that makes it keeps it.
        self.is_keeper = False
        with raise_on_all_ranks(FAILURE), suppress(FileExistsError):
            if is_first:
                self.written.mkdir(parents=True)
                self.is_keeper = True
        with raise_on_all_ranks(FAILURE):
            if not self.written.is_dir():
                raise AdapterError(
                    f"This node does not see {self.path}, which rank 0 made. If the nodes do not "
                    "share the --save folder, pass --no-shared-storage."
                )

    def write_file(self, state: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """`torch.save`, to the disk. An error waits for `publish`, where every rank learns it."""
        if not isinstance(path, str | Path):
            self.save(state, path, *args, **kwargs)
            return
        try:
            with atomic_file(Path(path)) as stream:
                self.save(state, stream, *args, **kwargs)
        except Exception as error:
            self.error = self.error or error

    def publish(self) -> None:
        """Name the folder, then move the tracker, then prune: each on all nodes before the next."""
        with raise_on_all_ranks(FAILURE):
            if self.error:
                raise self.error
        if not has_shared_storage():
            fetch(self.written, folders.is_common)
        previous = kept = None
        with raise_on_all_ranks(FAILURE):
            if self.is_keeper:
                # A run that went back with --ckpt-step may yet want the steps that it left.
                if self.final.exists() and 0 < (script_flag("ckpt_step") or 0) < self.iteration:
                    kept = self.root / f"replaced_{self.final.name}_{time.time_ns()}"
                publish([self.written], self.root)
                if kept:
                    self.written.rename(kept)  # `publish` has left the old folder there.
                with suppress(AdapterError):  # A damaged tracker is about to be replaced.
                    previous = folders.read_tracker(self.root)
        with raise_on_all_ranks(FAILURE):
            if self.is_keeper:
                folders.write_tracker(self.root, self.iteration)
                shutil.rmtree(self.path, ignore_errors=True)
        if previous is not None and self.retain_interval is not None:
            self._prune(previous, self.retain_interval)
        for report in self.reports:
            report()

    def _prune(self, previous: int, retain_interval: int) -> None:
        old = folders.iteration_folder(self.root, previous)
        is_retained = retain_interval and previous % retain_interval == 0
        # A later one is another run's, or this one's from before it started again.
        if 0 < previous < self.iteration and not is_retained and not old.is_symlink():
            logger.warning(f"deleting the checkpoint {old}")
            threading.Thread(target=shutil.rmtree, args=(old, True)).start()
