"""The name that frameworks import. To Megatron the package stays absent: it has no kernels."""

import builtins
import sys
from typing import Any

from mindspeed_adapter_compat import shadowing

if _problem := shadowing(__name__, sys.path):
    raise RuntimeError(_problem)

IS_PLACEHOLDER = True  # The adapter looks for this name.
_import = builtins.__import__


def _is_megatron(namespace: dict | None) -> bool:
    name = str((namespace or {}).get("__name__"))
    return name.startswith("megatron.") and not name.startswith("megatron.bridge")


def _absent() -> ModuleNotFoundError:
    return ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)


def _import_unless_megatron(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """No other hook sees the import of a module that is loaded already."""
    if not level and name.partition(".")[0] == __name__ and _is_megatron(globals):
        raise _absent()
    if not level and name.startswith("megatron."):
        _import("mindspeed_adapter")
    return _import(name, globals, locals, fromlist, level)


def _importer() -> dict:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("importlib", "wrapt")):
        frame = frame.f_back
    return frame.f_globals


if _is_megatron(_importer()):
    raise _absent()
builtins.__import__ = _import_unless_megatron
# PEFT imports this package in any program. Only one that uses Megatron gets the adapter.
if "megatron.core" in sys.modules:
    _import("mindspeed_adapter")

from transformer_engine import pytorch  # noqa: E402, F401
