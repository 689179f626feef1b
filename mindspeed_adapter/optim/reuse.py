"""Megatron's two mixed-precision optimizers, with split main params.

Gradients, clipping and checkpoint layout stay upstream's. Only what reads or writes a main param's
values is overridden, and a main param that leaves or enters is an ordinary fp32 tensor on the host.
"""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import (
    Float16OptimizerWithFloat16Params,
    MixedPrecisionOptimizer,
)
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.optim.remainders import SplitMainParam, free_storage, piece_length, split_of
from mindspeed_adapter.patching.swap import swapped


class _SplitMainParams(MixedPrecisionOptimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.splits: dict[Tensor, SplitMainParam] = {}  # By model parameter.
        params = [] if self.is_stub_optimizer else self._half_params()
        piece = piece_length(sum(param.main_param.numel() for param in params))
        for param in params:
            if param.dtype != torch.bfloat16:
                raise AdapterError(
                    f"reuse_fp32_param needs bf16 weights, and the model has {param.dtype} ones. "
                    "Build the model in bf16, or turn the option off."
                )
            self.splits[param] = self._split(param, piece)
            free_storage(param.main_param, self.splits[param])

    def _half_params(self) -> list[Any]:
        raise NotImplementedError

    def _split(self, param: Tensor, piece: int) -> SplitMainParam:
        raise NotImplementedError

    def _copy_main_params_to_model_params(self) -> None:
        """The step has written the weights already."""

    def _reset_remainders(self) -> None:
        for split in self.splits.values():
            split.remainder.zero_()

    def offload_to_cpu(self) -> None:
        self._move(super().offload_to_cpu, to_host=True)

    def restore_from_cpu(self) -> None:
        self._move(super().restore_from_cpu, to_host=False)

    def _move(self, move_the_rest: Callable[[], None], to_host: bool) -> None:
        with ExitStack() as stack:
            for param, split in self.splits.items():
                main_param = vars(param)["main_param"]
                split.remainder = split.remainder.to("cpu" if to_host else main_param.device)
                # Moving a freed main param would give it storage again.
                stack.callback(setattr, main_param, "data", main_param.data)
                main_param.data = main_param.new_empty(0)
            move_the_rest()


class SplitFloat16Optimizer(_SplitMainParams, Float16OptimizerWithFloat16Params):
    """Every rank holds the lower half of every weight."""

    def _half_params(self) -> list[Any]:
        return list(chain(*self.float16_groups))

    def _split(self, param: Tensor, piece: int) -> SplitMainParam:
        return SplitMainParam(param, slice(None), piece)

    def _copy_model_params_to_main_params(self, state_dict: dict | None = None) -> None:
        with swapped(self, float16_groups=[]):
            super()._copy_model_params_to_main_params(state_dict)
        self._reset_remainders()

    def state_dict(self, is_loading: bool = False) -> dict:
        main_params = [
            [self.splits[param].to_host().view(param.shape) for param in group]
            for group in self.float16_groups
        ]
        with swapped(self, fp32_from_float16_groups=main_params):
            return super().state_dict(is_loading)

    def load_state_dict(self, state_dict: dict) -> None:
        with swapped(self, fp32_from_float16_groups=[]):
            super().load_state_dict(state_dict)
        saved = state_dict["fp32_from_fp16_params"]
        for params, main_params in zip(self.float16_groups, saved, strict=True):
            for param, main_param in zip(params, main_params, strict=True):
                self.splits[param].load(main_param)


class SplitDistributedOptimizer(_SplitMainParams, DistributedOptimizer):
    """Each rank holds the remainders of its own shard."""

    def _half_params(self) -> list[Any]:
        return list(chain(*self.model_float16_groups))

    def _split(self, param: Tensor, piece: int) -> SplitMainParam:
        owned = self._get_model_param_range_map(param)["param"]
        tables = (chunk.param_to_bucket_group for chunk in self.model_chunks)
        bucket_group = next(table[param] for table in tables if param in table)
        return SplitMainParam(param, slice(owned.start, owned.end), piece, bucket_group)

    def _copy_model_params_to_main_params(self, state_dict: dict | None = None) -> None:
        with swapped(self, model_float16_groups=[]):
            super()._copy_model_params_to_main_params(state_dict)
        self._reset_remainders()
        if state_dict is not None:
            saved = self._build_model_param_to_state_dict_param_map(state_dict)
            for param, split in self.splits.items():
                split.load(saved[param].view(-1)[split.span])
            self._share_weights()

    def _get_main_param_and_optimizer_states(self, model_param: Tensor) -> dict:
        tensors = super()._get_main_param_and_optimizer_states(model_param)
        if split := split_of(tensors["param"]):
            tensors["param"] = split.to_host()
        return tensors

    def _set_main_param_and_optimizer_states(self, model_param: Tensor, tensors: dict) -> None:
        if split := split_of(super()._get_main_param_and_optimizer_states(model_param)["param"]):
            split.load(tensors["param"])
            tensors = tensors | {"param": None}  # Upstream skips what is not a tensor.
        super()._set_main_param_and_optimizer_states(model_param, tensors)

    def load_state_dict(self, state_dict: dict) -> None:
        super().load_state_dict(state_dict)
        if "param_state" in state_dict:
            self._share_weights()

    def load_parameter_state_from_dp_zero(self, *args: Any, **kwargs: Any) -> None:
        super().load_parameter_state_from_dp_zero(*args, **kwargs)
        self._share_weights()

    def _share_weights(self) -> None:
        """Loading a main param rounds its weight anew, and only on the rank that owns it."""
        for chunk in self.model_chunks:
            chunk.start_param_sync(force_sync=True)
