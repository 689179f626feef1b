"""Weight gradients that wait, so that a pipeline can send the input's gradient on first."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Work = list[Callable[[], None]]

# Not local to a thread: autograd runs a device's backward in a thread of its own.
_waiting: list[Work] = []


@contextmanager
def deferring() -> Iterator[Work]:
    """Collect the calls of `deferrable` functions, for the caller to run later."""
    _waiting.append([])
    try:
        yield _waiting[-1]
    finally:
        _waiting.pop()


def deferrable[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Mark a function that only adds to a main gradient."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if _waiting:
            _waiting[-1].append(functools.partial(function, *args, **kwargs))
        else:
            function(*args, **kwargs)

    return call
