"""Weight gradients that wait, so that a pipeline can send the input's gradient on first."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

Work = list[Callable[[], None]]

# Not local to a thread: autograd runs a device's backward in a thread of its own.
_waiting: list[tuple[set[int], Work]] = []


@contextmanager
def deferring(weights: Iterable[Any]) -> Iterator[Work]:
    """Collect the `deferrable` calls on these weights or their main gradients, to be run later."""
    _waiting.append(({id(x) for weight in weights for x in (weight, weight.main_grad)}, []))
    try:
        yield _waiting[-1][1]
    finally:
        _waiting.pop()


def deferrable[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Mark a function that only adds to the main gradient that its first argument is or has."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if not _waiting or id(args[0]) not in _waiting[-1][0]:
            return function(*args, **kwargs)
        versions = [(x, x._version) for x in args[1:] if isinstance(x, Tensor)]

        def later() -> None:
            if any(x._version != version for x, version in versions):
                raise RuntimeError(
                    "An operand of a weight gradient was changed in place while it waited. "
                    "Remove --dualpipev-dw-detach."
                )
            function(*args, **kwargs)

        _waiting[-1][1].append(later)

    return call
