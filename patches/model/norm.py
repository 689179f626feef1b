"""Fused RMSNorm, and norms that work under sequence parallelism."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import ON_NPU, Feature

feature = Feature("norm")

feature.switch("--use-fused-rmsnorm", "Fused RMSNorm.", config="model")


@feature.replace(
    "megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__",
    "Megatron's local norm is not fused, and asserts under sequence parallelism. Every local spec "
    "and the final norm build through this.",
    retire="The spec provider also chooses the final norm.",
)
def build_norm(cls: type, config: Any, hidden_size: int, eps: float) -> Any:
    from mindspeed_adapter.layers.norm import Norm

    return Norm(config, hidden_size, eps)


@feature.wrap(
    "megatron.core.transformer.transformer_block:TransformerBlock.__init__",
    "An NPU has one kernel for a residual sum and the next norm.",
    retire="The spec joins the two.",
    when=ON_NPU,
)
def join_sums_and_norms(original: Callable, self: Any) -> None:
    from mindspeed_adapter.layers.residual import fuse_residuals

    original()
    fuse_residuals(self)
