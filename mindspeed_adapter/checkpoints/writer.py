"""Writing a rank's shards of a `torch_dist` checkpoint, at once or from a thread.

A thread needs no device of its own, starts at once, and cannot outlive its rank to write into the
folder of the job that follows.
"""

import threading
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    _replace_state_dict_keys_with_sharded_keys,
    mcore_to_pyt_state_dict,
)

from mindspeed_adapter.checkpoints.ranks import raise_on_all_ranks
from mindspeed_adapter.checkpoints.staging import FAILURE
from mindspeed_adapter.platforms.devices import default_device

POLL_SECONDS = 1.0


class ShardWriter(dcp.FileSystemWriter):
    """torch plans the save. The shards, and then their index, are written after it returns."""

    def __init__(self, folder: str, in_background: bool) -> None:
        # `StagingDirectory` flushes.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self.in_background = in_background
        self.error: BaseException | None = None
        self.results: list = []

    def start(self, sharded_state_dict: dict, only_main_replica: bool) -> None:
        """A collective. Afterwards the model and the optimizer may change."""
        flat = _replace_state_dict_keys_with_sharded_keys(sharded_state_dict, only_main_replica)[0]
        planner = MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.save(mcore_to_pyt_state_dict(flat, False), storage_writer=self, planner=planner)
        source = _staged(self.plan, planner) if self.in_background else planner
        # A daemon, since a job that is failing cannot publish the checkpoint and must not wait.
        self.thread = threading.Thread(target=self._run, args=(source,), daemon=True)
        self.thread.start() if self.in_background else self.thread.run()

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future:
        self.plan = plan
        nothing: torch.futures.Future = torch.futures.Future()
        nothing.set_result([])
        return nothing

    def finish(self, metadata: dcp.Metadata, results: list) -> None:
        self.index = metadata

    def write_shards(self, source: Any) -> None:
        self.results = super().write_data(self.plan, source).wait()

    def _run(self, source: Any) -> None:
        try:
            self.write_shards(source)
        except BaseException as error:
            self.error = error

    def is_done(self, blocking: bool) -> bool:
        """Whether every rank has written. Raises on all ranks as soon as one has failed."""
        while True:
            # Short waits: a dead rank or writer shows at once, and no collective times out.
            if self.in_background:
                self.thread.join(POLL_SECONDS if blocking else 0)
            flags = [self.thread.is_alive(), self.error is not None]
            anywhere = torch.tensor(flags, dtype=torch.int32, device=default_device())
            dist.all_reduce(anywhere)
            is_writing, has_failed = anywhere.tolist()
            if has_failed:
                with raise_on_all_ranks(FAILURE):
                    if isinstance(self.error, Exception):
                        raise self.error
                    if self.error:
                        raise RuntimeError(f"the writer died: {self.error!r}")
            if not is_writing or not blocking:
                return not is_writing

    def write_index(self) -> None:
        """Once `is_done`. A collective."""
        is_first = dist.get_rank() == 0
        results: list = [None] * dist.get_world_size()
        dist.gather_object(self.results, results if is_first else None, dst=0)
        with raise_on_all_ranks(FAILURE):
            if is_first:
                super().finish(self.index, results)


def _staged(plan: dcp.SavePlan, planner: dcp.SavePlanner) -> SimpleNamespace:
    """Stands for the planner, with copies of its tensors on the host."""
    copies = {}
    for item in plan.items:
        data = planner.resolve_data(item)
        if isinstance(data, torch.Tensor):
            data = data.detach().to("cpu", non_blocking=True, copy=True)
        copies[id(item)] = data
    torch.cuda.synchronize()
    return SimpleNamespace(resolve_data=lambda item: copies.pop(id(item)))
