"""Ranks agree on whether a step failed, so that none is left waiting for another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from mindspeed_adapter.errors import AdapterError


def gather(value: Any) -> list[Any]:
    """Every rank's value, by rank."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def root_cause(error: BaseException) -> BaseException:
    """torch hides a failed write behind the error of closing its archive."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error


@contextmanager
def raise_on_all_ranks(failure: str = "{}") -> Iterator[None]:
    """If the block raises on any rank, every rank raises. The block must hold no collective.

    `failure` words an error that is not an AdapterError already, with `{}` for its cause.
    """
    problem = None
    try:
        yield
    except AdapterError as error:
        problem = str(error)
    except Exception as error:
        cause = root_cause(error)
        problem = failure.replace("{}", f"{type(cause).__name__}: {cause}")
    problems = gather(problem)
    for rank, problem in enumerate(problems):
        if problem is not None:
            raise AdapterError(problem if len(set(problems)) == 1 else f"rank {rank}: {problem}")
