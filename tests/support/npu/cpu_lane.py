"""Make `torch_npu.npu_*` work on CPU tensors, in a process that has no device."""

import importlib
from types import ModuleType

from torch.utils._foreach_utils import _get_foreach_kernels_supported_devices
from torch.utils.checkpoint import DefaultDeviceType

from tests.support.npu.kernels import registry
from tests.support.npu.loader import import_torch_npu


def load_cpu_kernels() -> ModuleType:
    """Import torch_npu with CPU kernels, and return it. `torch.npu.is_available()` is false."""
    torch_npu = import_torch_npu(device_present=False)
    registry.install()
    _avoid_device_initialisation()
    return torch_npu


def enter_lane() -> None:
    """From here on, the adapter's operators take their NPU branches on CPU tensors."""
    # Not at the top: the pretend device must be there before the adapter chooses a platform.
    from mindspeed_adapter.ops import dispatch

    load_cpu_kernels()
    dispatch.KERNEL_DEVICE = "cpu"


def _avoid_device_initialisation() -> None:
    # Attention's Meta kernel asks for the chip's version to decide on a warning.
    meta = importlib.import_module("torch_npu.op_plugin.meta._meta_registrations")
    meta._npu_fusion_attention_warning_printed = True

    # torch_npu's replacement asks for the device's name at every default optimizer step.
    optimizer = importlib.import_module("torch.optim.optimizer")
    optimizer._get_foreach_kernels_supported_devices = _get_foreach_kernels_supported_devices

    # Recomputation would save the device's RNG state.
    DefaultDeviceType.set_device_type("cpu")
