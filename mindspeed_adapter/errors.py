"""The errors that the adapter raises on purpose."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class AdapterError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


class PatchError(AdapterError):
    """A patch does not fit the code that is installed."""


def raise_problems(problems: list[str]) -> None:
    """Raise one error for all the problems, if there are any, so that one launch finds them all."""
    if len(problems) > 1:
        raise AdapterError("".join([f"{len(problems)} problems:", *(f"\n- {p}" for p in problems)]))
    if problems:
        raise AdapterError(problems[0])


def require_version(record: dict, version: int) -> None:
    """Refuse a record among a checkpoint's arguments that is in another format. It may be empty."""
    if record and record["version"] != version:
        raise AdapterError("A newer mindspeed_adapter wrote this checkpoint. Upgrade to read it.")


@contextmanager
def naming_refusals() -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        # Many of Megatron's assertions have no message; then the line itself must do.
        line = traceback.extract_tb(error.__traceback__)[-1].line
        raise AdapterError(f"Megatron refuses the flags: {str(error) or line}") from error
