"""Getting Megatron to import: the right version, with no Triton, no compiler and no stray TE."""

import importlib.util
import re
import sys
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patches.feature import OFF_CUDA, Feature
from mindspeed_adapter.patching.imports import find_source
from mindspeed_adapter.patching.patch import VERSION_READERS, Condition
from mindspeed_adapter.patching.registry import PATCHES, require_module

feature = Feature("megatron-import")

SUPPORTED = "0.19"
CUDA_PACKAGES = ("transformer_engine", "apex")


def megatron_folder() -> Path | None:
    """The `megatron` folder that an import would use."""
    source = find_source("megatron.core.package_info")
    return source and source.parents[1]


def megatron_version(folder: Path | None = None) -> str:
    """Read from the source, since a checkout has no package metadata."""
    folder = folder or megatron_folder()
    if folder is None:
        return "(not found)"
    text = (folder / "core" / "package_info.py").read_text(encoding="utf-8")
    return ".".join(re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", text, re.MULTILINE))


VERSION_READERS["megatron"] = megatron_version


def version_problem() -> str | None:
    if megatron_version().startswith(f"{SUPPORTED}."):
        return None
    return (
        f"mindspeed_adapter supports megatron-core {SUPPORTED}.x, but Python finds "
        f"{megatron_version()} in {megatron_folder() or 'no folder'}. Run `pip install "
        f'"megatron-core=={SUPPORTED}.*"`, and take any old checkout off PYTHONPATH and out of '
        "the working folder."
    )


@feature.wrap(
    "megatron.core",
    "Refuse an unsupported Megatron, or one that lacks a patched module, before it loads.",
    retire="Never.",
    runs="before-import",
)
def check_version() -> None:
    if problem := version_problem():
        raise AdapterError(problem)
    for patch in PATCHES:
        # A checkout may be megatron.core alone.
        if patch.module.startswith("megatron.core") or find_source("megatron.training"):
            require_module(patch)


@feature.wrap(
    "megatron.core",
    "Megatron uses Transformer Engine and Apex wherever they import, but their kernels need CUDA.",
    retire="Megatron chooses them by device.",
    when=OFF_CUDA,
    runs="before-import",
)
def hide_cuda_packages() -> None:
    for name in CUDA_PACKAGES:
        if sys.modules.get(name):
            raise AdapterError(
                f"{name} is loaded, and Megatron would call its CUDA kernels. Import "
                f"mindspeed_adapter before Megatron and {name}, or run `pip uninstall {name}`."
            )
        if importlib.util.find_spec(name):
            sys.modules[name] = None  # type: ignore[assignment]  # Makes its import fail.


@feature.replace(
    "megatron.core.transformer.moe.ops.paged_stash",
    "The one module that imports Triton unconditionally, which an NPU host lacks.",
    retire="Megatron guards that import.",
    when=Condition("no Triton", lambda: importlib.util.find_spec("triton") is None),
    runs="before-import",
)
def do_without_triton() -> dict[str, Any]:
    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise AdapterError("--moe-paged-stash needs Triton and CUDA. Remove the flag.")

    kernels = {"paged_stash_copy_kernel": missing, "paged_stash_pop_kernel": missing}
    return {"GLOBAL_BLOCK_SIZE": None, **kernels}


@feature.replace(
    "megatron.core.jit:jit_fuser",
    "torch.compile needs a compiler at run time, and Triton-Ascend on an NPU.",
    retire="`--disable-jit-fuser` takes effect before Megatron's functions are decorated.",
    when=OFF_CUDA,
    runs="import",
)
def run_uncompiled(_: Any) -> None:
    # Only Megatron's names change, since the value is torch.compile itself. If Megatron was
    # imported first, some of its functions are decorated already.
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and module is not None:
            _uncompile(module, name)


def _uncompile(owner: Any, module: str) -> None:
    for name, value in list(vars(owner).items()):
        if name == "jit_fuser":
            setattr(owner, name, sys.modules["megatron.core.jit"].noop_decorator)
        elif isinstance(value, type):
            if value.__module__ == module and value is not owner:
                _uncompile(value, module)
        elif isinstance(value, FunctionType | staticmethod):
            plain = getattr(getattr(value, "__func__", value), "_torchdynamo_orig_callable", None)
            if plain is not None:
                plain = getattr(plain, "__func__", plain)
                is_static = isinstance(value, staticmethod)
                setattr(owner, name, staticmethod(plain) if is_static else plain)
