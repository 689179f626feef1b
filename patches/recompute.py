"""Recomputing cheap outputs instead of keeping them."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.patches.feature import Feature

feature = Feature("recompute")

feature.flag(
    "--recompute-norm",
    "Drop the output of each layer's two norms after use, and compute it again for backward.",
    config="model",
    action="store_true",
)


@feature.wrap(
    "megatron.core.transformer.transformer_layer:TransformerLayer.__init__",
    "Upstream recomputes norms only under selective granularity, which excludes the full one.",
    retire="`--recompute-modules` combines with full recomputation.",
)
def recompute_norms(original: Callable, self: Any, *args: Any, **kwargs: Any) -> None:
    from megatron.core.transformer.identity_op import IdentityOp

    original(self, *args, **kwargs)
    if self.config.recompute_norm:
        self.recompute_input_layernorm = not isinstance(self.input_layernorm, IdentityOp)
        self.recompute_pre_mlp_layernorm = not isinstance(self.pre_mlp_layernorm, IdentityOp)


@feature.wrap(
    "megatron.core.tensor_parallel.random:CheckpointWithoutOutput",
    "Upstream's needs Transformer Engine, and compiles C++ during the first backward.",
    retire="Megatron's needs neither.",
)
def discard_without_a_compiler(original: Callable, fp8: Any = False) -> Any:
    from mindspeed_adapter.layers.recompute import DiscardedOutput

    return original(fp8) if fp8 else DiscardedOutput()
