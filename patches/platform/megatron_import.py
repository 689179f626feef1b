"""Getting Megatron to import: the right version, with no Triton, no compiler and no stray TE."""

import importlib.util
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import CUDA_PACKAGES, OFF_CUDA, ON_NPU, Feature, is_loaded
from mindspeed_adapter.patches.releases import version_problem
from mindspeed_adapter.patching.imports import find_source
from mindspeed_adapter.patching.patch import Condition
from mindspeed_adapter.patching.registry import PATCHES, require_module

feature = Feature("megatron-import", is_stock=True)


@feature.wrap(
    "megatron.core",
    "Refuse an unsupported Megatron, or one that lacks a patched module, before it loads.",
    runs="before-import",
)
def check_version() -> None:
    if problem := version_problem():
        raise AdapterError(problem)
    for patch in PATCHES:
        # A checkout may be megatron.core alone.
        is_there = patch.module.startswith("megatron.core") or find_source("megatron.training")
        if is_there and patch.fits_release() and find_source(patch.package):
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
        if is_loaded(name):
            raise AdapterError(
                f"{name} is loaded, and Megatron would call its CUDA kernels. Import "
                f"mindspeed_adapter before Megatron and {name}, or run `pip uninstall {name}`."
            )
        source = find_source(name)
        if source and not (source.is_file() and b"IS_PLACEHOLDER" in source.read_bytes()):
            sys.modules[name] = None  # type: ignore[assignment]  # Makes its import fail.


def do_without_triton(owner: Feature, module: str) -> None:
    owner.replace(
        module,
        "It imports Triton unconditionally, which an NPU host lacks.",
        retire="Megatron guards that import.",
        when=Condition("no Triton", lambda: importlib.util.find_spec("triton") is None),
        runs="before-import",
    )(lack_kernels)


def lack_kernels() -> dict[str, Any]:
    def find(name: str) -> Callable:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise AdapterError(f"{name} needs Triton and CUDA. Remove the flag that asks for it.")

        return missing

    return {"__getattr__": find}


def keep_triton_off_npus(owner: Feature, module: str) -> None:
    @owner.wrap(
        module,
        "It runs a Triton kernel on any tensor that `is_cuda`, as all do under `transfer_to_npu`.",
        retire="Megatron asks for the device's type.",
        when=ON_NPU,
        runs="import",
    )
    def have_no_triton(target: Any) -> None:
        target.HAVE_TRITON = False


do_without_triton(feature, "megatron.core.transformer.moe.ops.paged_stash")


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
