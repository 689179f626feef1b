"""Two passes that take turns, so that each computes while the other's all-to-all is in flight.

A pass cannot be suspended in the middle of autograd, so one of them has a thread of its own. Only
one thread runs at a time, and they change places only in `switch`. Every rank therefore issues
its kernels and collectives in the same order, on the same stream.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue

from mindspeed_adapter import platforms

# Where the pass that is suspended listens, and what saves a pass's share of the global state.
_suspended: list[tuple[SimpleQueue, Callable[[], AbstractContextManager]]] = []


def switch(failure: BaseException | None = None) -> None:
    """Let the other pass run, if there is one, until it switches back or ends."""
    if not _suspended:
        return
    (other, saving), own = _suspended.pop(), SimpleQueue[BaseException | None]()
    with saving():
        _suspended.append((own, saving))
        other.put(failure)
        if error := own.get():
            raise error


def take_turns(
    forward: Callable[[], None],
    backward: Callable[[], None],
    saving: Callable[[], AbstractContextManager],
) -> None:
    """`backward` starts. A pass is inside `saving()` for as long as it is suspended."""
    runtime, start = platforms.current().runtime, SimpleQueue[BaseException | None]()
    device, stream = runtime.current_device(), runtime.current_stream()

    def in_thread() -> None:
        error = start.get()
        try:
            runtime.set_device(device)
            with runtime.stream(stream):
                backward()
        except BaseException as raised:
            error = raised
        _suspended.pop()[0].put(error)

    _suspended.append((start, saving))
    _thread().submit(in_thread)
    try:
        switch()
        forward()
    except BaseException:
        with suppress(InterruptedError):  # Its next collective would have no partner.
            switch(InterruptedError())
        raise
    while _suspended:
        switch()


@functools.cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "backward")
