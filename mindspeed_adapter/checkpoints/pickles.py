"""Reading one rank's file of a `torch` checkpoint, without running anything that it names.

torch's `weights_only` reader will not do: it cannot parse pickle protocol 4, which MindSpeed-LLM's
converter writes, and it stops at any class of an older Megatron among the saved arguments.
"""

import enum
import functools
import os
import pickle
import sys
import zipfile
from types import SimpleNamespace
from typing import Any

import torch
from torch.serialization import load

from mindspeed_adapter.errors import AdapterError

ALLOWED = {
    "_codecs": {"encode"},
    "_io": {"BytesIO"},
    "__builtin__": {"bytes", "dict", "list", "set"},
    "argparse": {"Namespace"},
    "builtins": {"bytes", "dict", "list", "set"},
    "collections": {"OrderedDict", "defaultdict"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch": {"Size", "Tensor"},
    "torch._tensor": {"_rebuild_from_type_v2"},
    "torch._utils": {
        "_rebuild_parameter",
        "_rebuild_parameter_with_state",
        "_rebuild_tensor_v2",
        "_rebuild_tensor_v3",
    },
    "torch.storage": {"UntypedStorage"},
    "types": {"SimpleNamespace"},
}
MOVED = {"numpy.core.multiarray": "numpy._core.multiarray"}


class Unread:
    """Stands for an object of any other class, and drops its contents."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __init__


def _member(cls: Any, value: Any) -> Any:
    return next((member for member in cls if member.value == value), Unread())


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = MOVED.get(module, module)
        if name in ALLOWED.get(module, ()):
            return super().find_class(module, name)
        # Only modules that are loaded already: an import runs code too.
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(found, torch.dtype):
            return found
        if isinstance(found, enum.EnumType):
            return functools.partial(_member, found)
        return Unread


def require_whole(path: str | os.PathLike) -> None:
    """Refuse a file of `torch.save` that is absent, or lacks the index that ends it."""
    if not os.path.isfile(path):
        raise AdapterError(f"The checkpoint file {path} is missing. Restore it, or load another.")
    if not zipfile.is_zipfile(path):
        raise AdapterError(
            f"The checkpoint file {path} is truncated or damaged. Restore it, or load another."
        )


def load_rank_file(path: str | os.PathLike) -> dict[str, Any]:
    """The file's contents, with its tensors memory-mapped on the CPU.

    Tensors, arrays, containers and enums of loaded modules are rebuilt. All else is `Unread`.
    """
    require_whole(path)
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
    try:
        with zipfile.ZipFile(path) as archive:
            # torch would hand such a file to TorchScript, past the unpickler.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
        state = load(path, "cpu", pickle_module=reader, weights_only=False, mmap=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise AdapterError(f"The checkpoint file {path} cannot be read: {error}") from error
    if not isinstance(state, dict):
        raise AdapterError(f"{path} is not a file of a Megatron checkpoint.")
    return state
