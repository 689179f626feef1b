"""One pretend device, on which fake tensors show where code puts its data."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.npu.loader import import_torch_npu


def load_pretend_device() -> ModuleType:
    """Import torch_npu with device 0 initialised, and return it. No kernel can be launched."""
    torch_npu = import_torch_npu(device_present=True)
    torch.npu.set_device(0)
    return torch_npu


@contextmanager
def fake_npu(**options) -> Iterator[FakeTensorMode]:
    """Make new tensors fake, and fail on `cuda` or on float64 on `npu`.

    `options` go to `FakeTensorMode`.
    """
    with FakeTensorMode(**options) as mode, _Placement():
        yield mode


class _Placement(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:
            return func(*args)
        _check(func, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        _check(func, result)
        return result


def _check(func, values) -> None:
    for value in tree_leaves(values):
        is_tensor = isinstance(value, torch.Tensor)
        device = value.device if is_tensor else value
        if not isinstance(device, torch.device):
            continue
        if device.type == "cuda":
            raise AssertionError(f"{func} uses the cuda device")
        if is_tensor and device.type == "npu" and value.dtype == torch.float64:
            raise AssertionError(f"{func} uses a float64 tensor on npu")
