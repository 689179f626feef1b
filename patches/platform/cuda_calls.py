"""Code written for CUDA reaches the NPU or the CPU. On cuda, torch is left alone.

Both platforms share these patches, so the CPU runs exercise the NPU's redirects too.
"""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter import platforms
from mindspeed_adapter.features import OFF_CUDA, ON_CPU, ON_NPU, Feature

feature = Feature("cuda-calls", retire="Megatron uses torch.accelerator.", is_stock=True)

FUNCTIONS = """
    is_available device_count current_device set_device get_device_name
    synchronize current_stream default_stream set_stream stream is_current_stream_capturing
    get_rng_state set_rng_state manual_seed
    empty_cache mem_get_info memory_stats reset_peak_memory_stats
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved
""".split()  # noqa: SIM905
# On the CPU, other libraries must go on seeing no CUDA device.
NPU_FUNCTIONS = ["get_device_properties", "manual_seed_all"]
CLASSES = ["Stream", "Event", "device"]
FACTORIES = """
    tensor as_tensor empty zeros ones full arange linspace eye rand randn randint randperm
    empty_like zeros_like ones_like full_like rand_like randn_like
""".split()  # noqa: SIM905


def _forward_function(name: str) -> Callable:
    def call_runtime(*args: Any, **kwargs: Any) -> Any:
        from mindspeed_adapter.platforms.devices import translate

        # A bare number may be a seed, and is a valid index on any platform as it is.
        args = tuple(arg if type(arg) is int else translate(arg) for arg in args)
        if "device" in kwargs:
            kwargs["device"] = translate(kwargs["device"])
        return getattr(platforms.current().runtime, name)(*args, **kwargs)

    return call_runtime


def _forward_class(name: str) -> Callable:
    def use_runtime_class(_: type) -> None:
        import torch

        # Only this public name changes: torch's own modules go on using the real class.
        setattr(torch.cuda, name, getattr(platforms.current().runtime, name))

    return use_runtime_class


def place_on_platform(original: Callable, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs or "pin_memory" in kwargs:
        from mindspeed_adapter.platforms.devices import translate_factory_options

        translate_factory_options(kwargs)
    return original(*args, **kwargs)


for _name in FUNCTIONS + NPU_FUNCTIONS:
    feature.replace(
        f"torch:cuda.{_name}",
        "Devices, streams, RNG and memory are the platform's.",
        when=ON_NPU if _name in NPU_FUNCTIONS else OFF_CUDA,
    )(_forward_function(_name))
for _name in CLASSES:
    feature.replace(
        f"torch:cuda.{_name}",
        "Streams, events and device scopes are the platform's.",
        when=OFF_CUDA,
        runs="import",
    )(_forward_class(_name))
for _name in FACTORIES:
    feature.wrap(f"torch:{_name}", '`device="cuda"` means the platform.', when=OFF_CUDA)(
        place_on_platform
    )


@feature.wrap(
    "torch",
    "TorchScript knows its built-in functions by identity, and must know the wrapped ones.",
    when=OFF_CUDA,
    runs="import",
)
def keep_factories_scriptable(torch: Any) -> None:
    for name in FACTORIES:
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")


@feature.wrap("torch:Tensor.to", '`.to("cuda")` means the platform.', when=OFF_CUDA)
def move_to_platform(original: Callable, self: Any, *args: Any, **kwargs: Any) -> Any:
    from mindspeed_adapter.platforms.devices import translate

    if args:
        args = (translate(args[0]), *args[1:])
    elif "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    return original(self, *args, **kwargs)


@feature.replace("torch:Tensor.cuda", "`.cuda()` means the platform.", when=OFF_CUDA)
def copy_to_platform(self: Any, device: Any = None, non_blocking: bool = False, **more: Any) -> Any:
    return self.to("cuda" if device is None else device, non_blocking=non_blocking, **more)


@feature.replace("torch:Tensor.pin_memory", "Pinning needs an accelerator.", when=ON_CPU)
def stay_unpinned(self: Any, device: Any = None) -> Any:
    return self


@feature.wrap("torch:autocast.__init__", 'Autocast for "cuda" means the NPU.', when=ON_NPU)
def autocast_on_npu(
    original: Callable, self: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    original(self, "npu" if device_type == "cuda" else device_type, *args, **kwargs)


def _platform_backend(backend: Any) -> Any:
    platform = platforms.current()
    if not isinstance(backend, str) or "nccl" not in backend.lower():
        return backend
    if platform.name == "cpu":
        return platform.backend
    return backend.lower().replace("nccl", platform.backend).replace("cuda", platform.name)


@feature.wrap(
    "torch:distributed.init_process_group",
    "`nccl` means HCCL on an NPU, and gloo on the CPU.",
    when=OFF_CUDA,
)
def start_platform_backend(
    original: Callable, backend: Any = None, *args: Any, **kwargs: Any
) -> None:
    # It binds the group to a CUDA device early, which is only an optimisation.
    kwargs.pop("device_id", None)
    original(_platform_backend(backend), *args, **kwargs)


@feature.wrap(
    "torch:distributed.new_group",
    "`nccl` means HCCL on an NPU, and gloo on the CPU.",
    when=OFF_CUDA,
)
def group_on_platform_backend(
    original: Callable,
    ranks: Any = None,
    timeout: Any = None,
    backend: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return original(ranks, timeout, _platform_backend(backend), *args, **kwargs)
