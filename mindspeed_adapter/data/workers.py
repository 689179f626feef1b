"""An ordered map over worker processes that never runs far ahead of its consumer."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import batched
from typing import Any

from mindspeed_adapter.errors import AdapterError

BATCH = 64

_function: Callable[[Any], Any]  # Set in each worker.


def ordered_map[T, R](function: Callable[[T], R], items: Iterable[T], workers: int) -> Generator[R]:
    """Like `map`. The standard pools would read all of `items` into memory."""
    if workers == 1:
        yield from map(function, items)
        return

    # Forked workers inherit the tokenizer. Spawned ones would each import torch and load it.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (function,))
    pending: deque[Future[list[R]]] = deque()
    try:
        for batch in batched(items, BATCH):
            pending.append(pool.submit(_apply, batch))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
    except BrokenProcessPool as error:
        raise AdapterError(
            "a worker process died, most often for lack of memory. Try fewer --workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its thread pool does not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # After a SIGKILL of the parent, a worker would wait on its queue for ever.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _apply(batch: Iterable[Any]) -> list[Any]:
    return [_function(item) for item in batch]
