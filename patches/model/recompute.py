"""Recomputing cheap outputs instead of keeping them."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.patching.swap import swapped

feature = Feature("recompute")

feature.toggle(
    "--recompute-norm",
    "Drop the output of each layer's two norms after use, and compute it again for backward.",
    config="model",
)
SWITCHES = ("recompute_norm", "recompute_activation_function")
for _switch in SWITCHES:
    _name = flag_of(_switch)
    feature.flag(
        f"{_name}-num-layers",
        f"Limit `{_name}` to this many layers of a stage, after the `--recompute-num-layers`.",
        config="model",
        type=int,
    )
feature.toggle(
    "--enable-recompute-layers-per-pp-rank",
    "Counts of recomputed layers are for a pipeline rank, not for each of its virtual stages.",
    config="model",
)
feature.flag(
    "--moe-zero-memory-num-layers",
    "Limit `--moe-zero-memory` to this many layers of a pipeline rank.",
    config="model",
    type=int,
)


@feature.check_config
def check_counts(config: Any) -> Iterator[str]:
    counts = {x: n for x in SWITCHES if (n := getattr(config, f"{x}_num_layers")) is not None}
    for switch, count in counts.items():
        name = flag_of(switch)
        if count < 0 or not getattr(config, switch):
            yield f"{name}-num-layers must be 0 or more, and needs {name}."
    count = config.moe_zero_memory_num_layers
    if count is not None and (count < 0 or config.moe_zero_memory == "disable"):
        yield "--moe-zero-memory-num-layers must be 0 or more, and needs --moe-zero-memory."
    if counts or config.enable_recompute_layers_per_pp_rank:
        flags = "--enable-recompute-layers-per-pp-rank and --recompute-*-num-layers"
        if config.recompute_granularity == "full" and config.recompute_method == "uniform":
            yield f"{flags} choose layers, and `uniform` takes all. Use --recompute-method block."


@feature.wrap(
    "megatron.core.transformer.transformer_layer:TransformerLayer.__init__",
    "Upstream recomputes norms only under selective granularity, which excludes the full one.",
    retire="`--recompute-modules` combines with full recomputation.",
)
def recompute_norms(
    original: Callable,
    self: Any,
    config: Any,
    layer_number: int,
    vp_stage: int | None,
    is_mtp_layer: bool,
) -> None:
    from megatron.core.transformer.identity_op import IdentityOp

    from mindspeed_adapter.layers.recompute import config_of_layer

    original(config=config if is_mtp_layer else config_of_layer(config, layer_number - 1, vp_stage))
    if self.config.recompute_norm:
        self.recompute_input_layernorm = not isinstance(self.input_layernorm, IdentityOp)
        self.recompute_pre_mlp_layernorm = not isinstance(self.pre_mlp_layernorm, IdentityOp)


@feature.wrap(
    "megatron.core.recompute:checkpointed_forward",
    "It recomputes `recompute_num_layers` in every virtual stage, so no count between is possible.",
    retire="Megatron can count for a whole pipeline rank.",
)
def share_among_chunks(original: Callable, self: Any) -> Any:
    from mindspeed_adapter.layers.recompute import config_of_chunk

    with swapped(self, config=config_of_chunk(self)):
        return original()


@feature.wrap(
    "megatron.core.tensor_parallel.random:CheckpointWithoutOutput",
    "Upstream's needs Transformer Engine, and compiles C++ during the first backward.",
    retire="Megatron's needs neither.",
)
def discard_without_a_compiler(original: Callable, fp8: Any) -> Any:
    from mindspeed_adapter.layers.recompute import CheckpointWithoutOutput

    return original() if fp8 else CheckpointWithoutOutput()
