"""The three platforms, and which one this process runs on. Importing this does not load torch."""

import functools
import glob
import importlib.util
import os
import sys
from dataclasses import dataclass
from types import ModuleType

from mindspeed_adapter.errors import AdapterError

VARIABLE = "MINDSPEED_ADAPTER_PLATFORM"
BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}
DEVICE_FILES = "/dev/davinci[0-9]*"


@dataclass(frozen=True)
class Platform:
    """`name` is also torch's device type. `why` says how it was chosen."""

    name: str
    why: str

    @property
    def backend(self) -> str:
        """The collective library that `nccl` stands for."""
        return BACKENDS[self.name]

    @property
    def runtime(self) -> ModuleType:
        """This platform's counterpart of `torch.cuda`: devices, streams, RNG and memory."""
        if self.name == "cpu":
            return importlib.import_module("mindspeed_adapter.platforms.cpu")
        return getattr(sys.modules["torch"], self.name)


def requested() -> str | None:
    """The platform that the environment names, if any."""
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name and name not in BACKENDS:
        raise AdapterError(f"{VARIABLE} is {name!r}. Set it to npu, cuda or cpu, or unset it.")
    return name or None


def sign_of_npu() -> str | None:
    """What marks this machine as an Ascend host."""
    if "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu"):
        return "torch_npu is installed"
    if files := sorted(glob.glob(DEVICE_FILES)):
        return f"{files[0]} exists"
    return None


@functools.cache
def current() -> Platform:
    """Choose npu, cuda or cpu, in that order. A broken NPU is an error, never a CPU run."""
    import torch

    name = requested()
    why = f"{VARIABLE}={name}"
    if name is None:
        if sign := sign_of_npu():
            name, why = "npu", sign
        elif torch.cuda.is_available():
            name, why = "cuda", "torch sees a CUDA device"
        else:
            name, why = "cpu", "no NPU or CUDA device was found"
    if name == "npu":
        from mindspeed_adapter.platforms import npu

        npu.load(why)
    elif name == "cuda" and not torch.cuda.is_available():
        raise AdapterError(f"{why}, but torch sees no CUDA device. Unset it, or set it to cpu.")
    return Platform(name, why)
