"""A base for modules that have parameters outside Megatron's linear layers."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.utils import (
    ensure_metadata_has_dp_cp_group,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor
from torch.nn import Parameter

from mindspeed_adapter.platforms.devices import default_device


class Sharded(MegatronModule):
    def __init__(self, config: Any, tp_group: Any) -> None:
        super().__init__(config)
        self.tp_group = tp_group

    def parameter(
        self, method: Callable[[Tensor], Any], *shape: int, is_split: bool = False
    ) -> Parameter:
        """`shape` is this rank's: TP splits the rows, or else every rank has it whole."""
        device = None if self.config.use_cpu_initialization else default_device()
        method(values := torch.empty(shape, dtype=self.config.params_dtype, device=device))
        parameter = Parameter(values)
        vars(parameter)["init_method"] = method  # For `initial_weights`, which draws it again.
        if is_split:
            set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        else:  # The mark makes Megatron sum the gradients of the ranks' tokens.
            vars(parameter)["sequence_parallel"] = self.config.sequence_parallel
        return parameter

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict:
        state = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        own = dict(self.named_parameters(recurse=False))
        split = {name: x for name, x in own.items() if getattr(x, "tensor_model_parallel", False)}
        data = ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"]
        return state | make_sharded_tensors_for_checkpoint(
            split,
            prefix,
            dict.fromkeys(split, 0),
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=data,
        )


class Weight(Sharded):
    """Calling a module is what makes --overlap-param-gather wait for its parameters."""

    def __init__(self, config: Any, group: Any, *spec: Any, **options: Any) -> None:
        super().__init__(config, group)
        self.weight = self.parameter(*spec, **options)

    def forward(self) -> Tensor:
        return self.weight
