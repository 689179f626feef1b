"""Matching a patch's parameters, and a call's arguments, to the target's signature."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
OPEN = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def by_name(function: Callable, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """A call's arguments under their parameters' names. Defaults are not filled in."""
    return inspect.signature(function).bind(*args, **kwargs).arguments


def mismatch(function: Callable, target: Callable, skip: int) -> str | None:
    """Say why `function`, less its first `skip` parameters, cannot take the target's calls."""
    try:
        theirs = list(inspect.signature(target).parameters.values())
    except ValueError:  # Written in C, with no signature to compare.
        return None
    ours = list(inspect.signature(function).parameters.values())[skip:]
    if theirs and all(parameter.kind in OPEN for parameter in theirs):
        return None

    our_order = [p.name for p in ours if p.kind in POSITIONAL]
    their_order = [p.name for p in theirs if p.kind in POSITIONAL]
    our_names = {p.name for p in ours if p.kind not in OPEN}
    their_names = {p.name for p in theirs if p.kind not in OPEN}
    is_open = any(parameter.kind in OPEN for parameter in ours)
    if (
        our_order == their_order[: len(our_order)]
        and our_names <= their_names
        and (is_open or our_names == their_names)
    ):
        return None
    return f"the signature is ({_spell(theirs)}), and the patch expects ({_spell(ours)})"


def _spell(parameters: list[Parameter]) -> str:
    bare = (p.replace(annotation=Parameter.empty, default=Parameter.empty) for p in parameters)
    return ", ".join(map(str, bare))
