"""Linear layers with Transformer Engine's interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.mxfp8 import recipe_of
from mindspeed_adapter.layers.norm import norm_parameters, normalize
from mindspeed_adapter.layers.recompute import CheckpointWithoutOutput
from mindspeed_adapter.ops.linear import linear
from mindspeed_adapter.platforms.devices import default_device

LOCAL_CLASSES = {"column": ColumnParallelLinear, "row": RowParallelLinear}
PARTITION_DIMS: dict[Any, dict[str, int]] = {
    ColumnParallelLinear: {"weight": 0, "bias": 0},
    RowParallelLinear: {"weight": 1},
    None: {},
}
# They name a layer for CUDA's overlap buffers and FP8 recipes, or repeat what the config holds.
UNREAD = {"tp_comm_buffer_name", "name", "pg_collection"}


def local_linear(parallel_mode: str, *sizes: int, **options: Any) -> Any:
    """Megatron's own layer, which makes, marks and initialises this rank's parameters."""
    if parallel_mode == "row":
        options |= {"input_is_parallel": True, "skip_bias_add": True}
    layer = LOCAL_CLASSES[parallel_mode](*sizes, **options)
    if layer.bias is not None:  # Transformer Engine does so even with no initialisation.
        layer.bias.data.zero_()
    return layer


def refuse_options(layer: Any, options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value and name not in UNREAD]:
        raise AdapterError(
            f"{type(layer).__name__} cannot follow {', '.join(given)} without Transformer Engine."
        )


class BaseLinear(torch.nn.Module):
    """Checkpoints have Transformer Engine's `_extra_state`, whose scales MXFP8 does not need."""

    is_quantized = True  # Under MXFP8, unless its model makes it an exception.

    def backward_dw(self) -> None:
        """Weights' gradients are never delayed."""

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: Any) -> None:
        return None

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        for key in [key for key in state_dict if key.startswith(f"{prefix}_extra_state")]:
            del state_dict[key]
        state_dict[f"{prefix}_extra_state"] = None
        super()._load_from_state_dict(state_dict, prefix, *args)


class Linear(BaseLinear):
    """It runs the forward pass of Megatron's local layer, but is not one.

    PEFT and the frameworks would read a local layer's sizes as whole, and these are one rank's.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str | None,
        config: Any,
        init_method: Callable,
        bias: bool,
        skip_bias_add: bool = False,
        is_expert: bool = False,
        tp_group: Any = None,
        stride: int = 1,
        **others: Any,
    ) -> None:
        super().__init__()
        refuse_options(self, others)
        self.config, self.is_expert, self.init_method = config, is_expert, init_method
        self.tp_group = self._tp_group = get_tensor_model_parallel_group_if_none(
            tp_group, is_expert=is_expert, check_initialized=False
        )
        self.local_class: Any = LOCAL_CLASSES.get(str(parallel_mode))
        self._add_norm(input_size, others.get("tp_comm_buffer_name"))
        if self.local_class is None:
            self.weight = self._whole((output_size, input_size), init_method)
            self.bias = self._whole((output_size,), None) if bias else None
            self.sequence_parallel, self.explicit_expert_comm = False, True
        else:
            options = {"config": config, "init_method": init_method, "bias": bias, "stride": stride}
            options |= {"is_expert": is_expert, "tp_group": self.tp_group}
            local = local_linear(str(parallel_mode), input_size, output_size, **options)
            own = (
                vars(local).keys() - vars(torch.nn.Module()).keys() - {"input_size", "output_size"}
            )
            vars(self).update({name: vars(local)[name] for name in own})
            self.weight, self.bias = local.weight, local.bias
        self.use_bias, self.te_return_bias = bias, bias and skip_bias_add
        self.skip_bias_add = skip_bias_add or not bias
        self.out_features, self.in_features = self.weight.shape
        self.parallel_mode = None if self.explicit_expert_comm else parallel_mode
        self.tp_size = 1 if self.explicit_expert_comm else self.tp_group.size()

    def _add_norm(self, size: int, role: str | None) -> None:
        """A fused norm's parameters come first, and optimizer state is stored by position."""

    def _whole(self, shape: tuple[int, ...], init_method: Callable | None) -> torch.nn.Parameter:
        config = self.config
        device = None if config.use_cpu_initialization else default_device()
        data = torch.zeros(shape, dtype=torch.float32, device=device)
        if config.perform_initialization and init_method is not None:
            # From the default generator, which has one state on all tensor-parallel ranks.
            init_method(data)
        parameter = torch.nn.Parameter(data.to(config.params_dtype))
        has_own_groups = self.is_expert and (
            config.expert_model_parallel_size > 1
            or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
        )
        # Each rank sees only its own tokens. The mark makes Megatron sum the gradients over TP.
        vars(parameter).update(
            sequence_parallel=config.sequence_parallel and not self.is_expert,
            tensor_model_parallel=False,
            allreduce=not has_own_groups,
        )
        return parameter

    def forward(self, x: Tensor) -> tuple[Any, ...]:
        """x: [..., in_features]. Returns the output, and the bias if it was not added."""
        if self.local_class is None:
            added, left = (None, self.bias) if self.skip_bias_add else (self.bias, None)
            return self._forward_impl(x, self.weight, added), left
        # Whoever sets the mode to None does the collectives around the layer.
        self.explicit_expert_comm = self.parallel_mode is None
        return self.local_class.forward(self, x)

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Any, **options: Any) -> Tensor:
        if self.local_class is None:
            out = linear(input, weight, recipe_of(self))
            return out if bias is None else out + bias
        return self.local_class._forward_impl(self, input, weight, bias=bias, **options)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            PARTITION_DIMS[self.local_class],
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.use_bias}, TP={self.tp_size}"


class TELinear(Linear):
    """With the `duplicated` mode, every tensor-parallel rank holds it whole."""


class TEColumnParallelLinear(TELinear):
    def __init__(self, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(input_size, output_size, parallel_mode="column", **options)


class TERowParallelLinear(TELinear):
    def __init__(
        self, input_size: int, output_size: int, *, input_is_parallel: bool, **options: Any
    ) -> None:
        refuse_options(self, {"input_is_parallel=False": not input_is_parallel})
        super().__init__(input_size, output_size, parallel_mode="row", **options)


class TELayerNormColumnParallelLinear(Linear):
    """A norm, and the column-parallel layer that reads it."""

    return_layernorm_output = return_layernorm_output_gathered = False

    def __init__(self, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(input_size, output_size, parallel_mode="column", **options)

    def _add_norm(self, size: int, role: str | None) -> None:
        config = self.config
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(config, size)
        is_latent = role in ("q_up_proj", "kv_up_proj")
        self.eps = config.latent_norm_epsilon if is_latent else config.layernorm_epsilon
        self.normalization = config.normalization
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> tuple[Any, ...]:
        """Under `return_layernorm_output`, it also returns the norm's output, as upstream's."""
        norm = partial(
            normalize, self.config, self.layer_norm_weight, self.layer_norm_bias, self.eps
        )
        if self.config.recompute_norm and not self.return_layernorm_output:
            discarded = CheckpointWithoutOutput()
            out, bias = super().forward(discarded.checkpoint(norm, x))
            discarded.discard_output_and_register_recompute(out)
            return out, bias
        out, bias = super().forward(normed := norm(x))
        if not self.return_layernorm_output:
            return out, bias
        if self.return_layernorm_output_gathered and self.sequence_parallel:
            normed = tensor_parallel.gather_from_sequence_parallel_region(
                normed, group=self.tp_group
            )
        return (out, bias, normed) if self.te_return_bias else ((out, normed), None)


def whole_linear(config: Any, group: Any, inputs: int, outputs: int) -> TELinear:
    """Every tensor-parallel rank holds it."""
    options = {"config": config, "init_method": config.init_method, "bias": False}
    return TELinear(inputs, outputs, parallel_mode="duplicated", tp_group=group, **options)
