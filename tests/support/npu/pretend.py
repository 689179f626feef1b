"""One pretend device, on which fake tensors show where code puts its data."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import torch
from torch._C._distributed_c10d import FakeWork
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.npu.loader import import_torch_npu


def load_pretend_device() -> ModuleType:
    """Import torch_npu with device 0 initialised, and return it. No kernel can be launched."""
    torch_npu = import_torch_npu(device_present=True)
    torch.npu.set_device(0)
    # torch fakes the other collectives; Megatron's gradient buffers use these.
    for name in ("allreduce", "allgather_into_tensor", "reduce_scatter_tensor"):
        torch.library.register_fake(f"c10d::{name}_coalesced_", lambda *_, **__: FakeWork().boxed())
    # It changes only the layout in memory, and torch_npu has no Meta kernel for it.
    torch.library.register_fake("npu::npu_format_cast", lambda x, *_, **__: torch.empty_like(x))
    return torch_npu


def select_npu_platform() -> None:
    """Load the pretend device, then let the adapter find it as it would find a real one."""
    os.environ.pop("MINDSPEED_ADAPTER_PLATFORM", None)
    load_pretend_device()
    importlib.import_module("mindspeed_adapter")


@contextmanager
def fake_npu(
    *, item: Callable[[torch.Tensor], float] | None = None, **options
) -> Iterator[FakeTensorMode]:
    """Make new tensors fake, and fail on `cuda` or on float64 on `npu`.

    Reading a computed value raises `DataDependentOutputException`, unless `item(tensor)` is there
    to make one up. `options` go to `FakeTensorMode`.
    """
    with (
        FakeTensorMode(**options) as mode,
        _Placement(item),
        mock.patch.object(torch.utils, "swap_tensors", _assign_data),
    ):
        yield mode


def _assign_data(parameter, converted) -> None:
    """`Module.to` swaps fake parameters, which fails on the mode's own weak references to them.

    Assigning keeps a parameter's identity and attributes, as happens on a device.
    """
    parameter.data = converted
    parameter.fake_device = converted.fake_device


class _Placement(TorchDispatchMode):
    def __init__(self, item):
        super().__init__()
        self.item = item

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:
            return func(*args)
        _check(func, (args, kwargs))
        try:
            result = func(*args, **(kwargs or {}))
        except DataDependentOutputException:
            if self.item is None or func is not torch.ops.aten._local_scalar_dense.default:
                raise
            return self.item(*args)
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
