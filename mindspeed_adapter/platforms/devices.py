"""Turning a device that says "cuda" into the platform's own."""

from typing import Any

import torch

from mindspeed_adapter import platforms


def names_cuda(device: Any) -> bool:
    """Whether `device` is "cuda", "cuda:1", such a `torch.device`, or a bare index."""
    if isinstance(device, str):
        return device.startswith("cuda")
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int


def translate(device: Any) -> Any:
    """The platform's device for a CUDA one. Anything else is returned as it is."""
    if not names_cuda(device):
        return device
    name = platforms.current().name
    if name == "cpu":
        return torch.device("cpu")
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.device(name) if index is None else torch.device(name, index)


def default_device() -> torch.device:
    """The device that this rank computes on."""
    platform = platforms.current()
    if platform.name == "cpu":
        return torch.device("cpu")
    return torch.device(platform.name, platform.runtime.current_device())


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for all that the device has been given."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def translate_factory_options(options: dict[str, Any]) -> None:
    """Rewrite, in place, the keywords of a call such as `torch.zeros`."""
    if names_cuda(options.get("device")):
        options["device"] = translate(options["device"])
    # An NPU would round float64 to float32. Megatron uses it only for clocks and counters.
    # `transfer_to_npu` may have translated the device already.
    if options.get("dtype") == torch.float64 and str(options.get("device")).startswith("npu"):
        options["device"] = "cpu"
    if options.get("pin_memory") and platforms.current().name == "cpu":
        options["pin_memory"] = False
