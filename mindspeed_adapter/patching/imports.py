"""Looking at modules before they are imported."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any


class _Watcher:
    """A finder that finds nothing, and runs hooks when it is asked for their module."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Callable[[], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        hooks = self.hooks.get(name, [])
        while hooks:
            # A hook that raises stays, so that catching the error once cannot get past it.
            hooks[0]()
            hooks.pop(0)


_WATCHER = _Watcher()


def before_import(module: str, hook: Callable[[], None]) -> None:
    """Run `hook` just before `module` is first imported, or now if it has been."""
    if module in sys.modules:
        hook()
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.hooks.setdefault(module, []).append(hook)


def find_source(module: str) -> Path | None:
    """The file (for a namespace package, a folder) that importing `module` would read.

    Unlike `importlib.util.find_spec`, this imports no parent package and runs no hook.
    """
    parts = module.split(".")
    folders: Sequence[str] | None = None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        spec = getattr(sys.modules.get(name), "__spec__", None) or _find_spec(name, folders)
        if spec is None:
            return Path(name) if sys.modules.get(module) else None
        if spec.origin is None and spec.submodule_search_locations and name not in sys.modules:
            # A namespace package has no code, and its children's paths refer to it.
            __import__(name)
        folders = list(spec.submodule_search_locations or [])
    return Path(spec.origin or next(iter(folders or []), module)) if spec else None


def _find_spec(name: str, folders: Sequence[str] | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        # wrapt's finder asks the others through importlib, which would import the parents.
        if finder is _WATCHER or type(finder).__module__.startswith("wrapt"):
            continue
        if spec := finder.find_spec(name, folders):
            return spec
    return None
