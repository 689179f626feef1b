"""Looking at modules before they are imported."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

Hook = Callable[[], dict[str, Any] | None]


class _Watcher:
    """A finder that runs hooks when it is asked for their module."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        hooks, stand_in = self.hooks.get(name, []), None
        while hooks:
            # A hook that raises stays, so that catching the error once cannot get past it.
            stand_in = hooks[0]() or stand_in
            hooks.pop(0)
        return None if stand_in is None else ModuleSpec(name, _StandIn(stand_in))


class _StandIn(Loader):
    def __init__(self, contents: dict[str, Any]) -> None:
        self.contents = contents

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.contents)


_WATCHER = _Watcher()


def before_import(module: str, hook: Hook) -> None:
    """Run `hook` just before `module` is first imported, or now if it has been.

    If it returns a dictionary, that becomes the module's contents, and its file is not run.
    """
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
