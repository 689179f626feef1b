"""What frameworks name as they are imported, or test a layer against."""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

NO_KERNELS = "needs the real Transformer Engine, which runs only on CUDA. Remove what asks for it."


class _Absent:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"{type(self).__name__} {NO_KERNELS}")


_NAMES = "Linear GroupedLinear LayerNormLinear LayerNormMLP TransformerLayer"
globals().update({name: type(name, (_Absent,), {}) for name in _NAMES.split()})
ops = SimpleNamespace(Sequential=type("Sequential", (_Absent,), {}))


def fp8_autocast(enabled: bool = True, **options: Any) -> AbstractContextManager:
    """Frameworks call it to switch FP8 off for one layer."""
    if enabled:
        raise RuntimeError(f"FP8 {NO_KERNELS}")
    from mindspeed_adapter.layers.mxfp8 import autocast
    from mindspeed_adapter.patching.swap import swapped

    return swapped(autocast, enabled=False)


fp8_model_init = fp8_autocast
