"""Writing a `torch_dist` checkpoint, at once or from a thread.

A thread needs no device of its own, starts at once, and cannot outlive its rank to write into the
folder of the job that follows.
"""

import queue
import threading
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_adapter.checkpoints.draft import FAILURE
from mindspeed_adapter.checkpoints.together import together
from mindspeed_adapter.platforms.devices import default_device

POLL_SECONDS = 1.0


class Results(queue.Queue):
    """Takes the results of one save. A failure is raised, not left until every rank has ended."""

    def put(self, item: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(item, Exception):
            raise item
        super().put(item, *args, **kwargs)


class ThreadWriter:
    """What Megatron's queue expects of an `AsyncCaller`, for one request."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def schedule_async_call(self, request: Any) -> None:
        arguments = list(request.async_fn_args)
        if request.preload_fn is not None:
            arguments[1] = request.preload_fn()  # Device to host, before the next step.
        write = request.async_fn and partial(
            request.async_fn, *arguments, **(request.async_fn_kwargs or {})
        )
        # A daemon, since a job that is failing cannot publish the checkpoint and must not wait.
        self.thread = threading.Thread(
            target=self._run, args=(write,), name="checkpoint writer", daemon=True
        )
        self.thread.start()

    def _run(self, write: Any) -> None:
        try:
            if write is not None:
                write()
        except BaseException as error:
            self.error = error

    def is_current_async_call_done(self, blocking: bool = False, no_dist: bool = False) -> bool:
        """Whether every rank has written. Raises on all ranks as soon as one has failed."""
        while True:
            # Short waits: a dead rank or writer shows at once, and no collective times out.
            self.thread.join(POLL_SECONDS if blocking else 0)
            flags = [self.thread.is_alive(), self.error is not None]
            if not no_dist:
                anywhere = torch.tensor(flags, dtype=torch.int32, device=default_device())
                dist.all_reduce(anywhere)
                flags = anywhere.tolist()
            is_writing, has_failed = flags
            if has_failed and no_dist:
                raise self.error  # type: ignore[misc]
            if has_failed:
                with together(FAILURE):
                    if self.error:
                        raise RuntimeError(f"the writer died: {self.error!r}") from self.error
            if not is_writing or not blocking:
                return not is_writing
