"""The patch manager. `wrap` and `replace` are the public API; nothing here knows of Megatron."""

from collections.abc import Callable

from mindspeed_adapter.patching.patch import Kind, Patch
from mindspeed_adapter.patching.registry import declare, require_module

__all__ = ["replace", "wrap"]


def wrap[F: Callable](target: str, *, reason: str, feature: str = "user") -> Callable[[F], F]:
    """Run the decorated function around `target`, which is "package.module:Class.attribute".

    It receives the original, then the caller's arguments (`self` first, for a method). The
    parameters that it names must be the target's. Later wrappers run outside earlier ones.
    """
    return _decorator(target, "wrap", feature, reason)


def replace[F: Callable](target: str, *, reason: str, feature: str = "user") -> Callable[[F], F]:
    """Run the decorated function in place of `target`. A target takes one replacement."""
    return _decorator(target, "replace", feature, reason)


def _decorator[F: Callable](target: str, kind: Kind, feature: str, reason: str) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        patch = Patch(target, kind, function, feature, reason)
        require_module(patch)
        declare(patch)
        return function

    return decorate
