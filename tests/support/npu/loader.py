"""Import the real torch_npu against the stub libraries."""

import ctypes
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from tests.support.npu.stubs import LIBRARIES
from tests.support.npu.wheel import prepare, stub_directory

# c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys()
_ALLOCATOR_KEYS = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"


def import_torch_npu(*, device_present: bool) -> ModuleType:
    """Import torch_npu, which patches torch for the rest of the process."""
    if "torch_npu" in sys.modules:
        raise RuntimeError("torch_npu is already imported: load it once, in a fresh process")
    site = prepare()

    # Child processes inherit these and `sys.path`; they must not load the wheel without stubs.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    # The queue would report a failed launch at some later, unrelated call.
    os.environ["TASK_QUEUE_ENABLE"] = "0"
    os.environ.pop("ASCEND_HOME_PATH", None)

    directory = stub_directory(site)
    runtime, *_ = [ctypes.CDLL(directory / name, ctypes.RTLD_GLOBAL) for name in LIBRARIES]
    ctypes.c_int.in_dll(runtime, "device_present").value = device_present

    if torch.backends.cuda.is_built():
        _forget_cuda_allocator_options(runtime)
    sys.path.insert(0, str(site))
    # torch_npu refuses to load beside another accelerator, even one that is only compiled in.
    with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):
        return importlib.import_module("torch_npu")


def _forget_cuda_allocator_options(runtime: ctypes.CDLL) -> None:
    """torch_npu registers option names that CUDA already has, and a duplicate aborts."""
    get_keys = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libc10.so")[_ALLOCATOR_KEYS]
    get_keys.restype = ctypes.c_void_p
    runtime.clear_string_set(ctypes.c_void_p(get_keys()))
