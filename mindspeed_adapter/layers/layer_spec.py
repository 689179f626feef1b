"""Specs that choose each layer when the model is built."""

from collections.abc import Callable
from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
from megatron.core.transformer.transformer_layer import (
    BaseTransformerLayer,
    get_transformer_layer_offset,
)

Chooser = Callable[[TransformerConfig, int], ModuleSpec]


def per_layer_spec(choose: Chooser) -> ModuleSpec:
    """A value for `--spec` that calls `choose(config, layer_number)` for each layer.

    The number counts from 1 over the whole model, across pipeline and virtual stages.
    """
    return ModuleSpec(module=_ChosenLayer, params={"choose": choose})


class _ChosenLayer(BaseTransformerLayer):
    """Megatron repeats one layer class. Constructing this one returns the layer chosen."""

    def __new__(
        cls,
        *,
        choose: Chooser,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: ProcessGroupCollection,
        vp_stage: int | None,
    ) -> Any:
        offset = get_transformer_layer_offset(config, vp_stage, pg_collection.pp.rank())
        return build_module(
            choose(config, offset + layer_number),
            config=config,
            layer_number=layer_number,
            pg_collection=pg_collection,
            vp_stage=vp_stage,
        )
