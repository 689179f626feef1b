"""A linear layer whose output gains (alpha / r) B A x.

The factors are parameters of the layer itself, so its weight keeps its name. Tensor parallelism
splits the factor that lies along the weight's `partition_dim`. Every rank has the other whole.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.ssm.utils import _split_tensor_factory
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from mindspeed_adapter.layers.mxfp8 import recipe_of
from mindspeed_adapter.layers.overlapped_linear import whole_product
from mindspeed_adapter.layers.te.grouped import TEGroupedLinear
from mindspeed_adapter.layers.te.linear import Linear

LINEARS = (ColumnParallelLinear, RowParallelLinear, Linear)
PARTITION = ("tensor_model_parallel", "partition_dim", "partition_stride", "partition_sizes")
BY_ROW = ("lora_B", "weight", "bias")


def adapt(
    linear: Any, config: Any, partition_sizes: list[int], seed: int, suffix: str = ""
) -> None:
    """`partition_sizes` are the rows of the projections that this rank's weight joins, if any.

    `suffix` is an expert's number, in a layer that holds several.
    """
    weight, sharded = getattr(linear, f"weight{suffix}"), None
    rows, columns = weight.shape
    rank, size = 0, 1
    kind = getattr(linear, "local_class", None) or type(linear)
    if issubclass(kind, RowParallelLinear):
        sharded, rank, size = "lora_A", linear.tp_group.rank(), linear.tp_group.size()
    elif issubclass(kind, ColumnParallelLinear):
        sharded = "lora_B"
    # As PEFT starts. Drawn whole and on the host, so that the layout does not change it.
    bound, generator = (columns * size) ** -0.5, torch.Generator().manual_seed(seed)
    A = torch.empty(config.lora_r, columns * size).uniform_(-bound, bound, generator=generator)
    factors = {"lora_A": A.chunk(size, 1)[rank].clone(), "lora_B": torch.zeros(rows, config.lora_r)}
    for name, values in factors.items():
        parameter = torch.nn.Parameter(values.to(weight).contiguous())
        # `allreduce` tells an expert's parameters from the others.
        marks = ["allreduce"] + ["sequence_parallel"] * (sharded is None)
        if name == sharded:
            marks += PARTITION
        vars(parameter).update({mark: vars(weight)[mark] for mark in marks if mark in vars(weight)})
        linear.register_parameter(name + suffix, parameter)
    linear.lora_sharded, linear.lora_partition_sizes = sharded, partition_sizes
    linear.lora_scale, linear.lora_fusion = config.lora_alpha / config.lora_r, config.lora_fusion
    linear.__class__ = _adapted_class(linear.__class__)


@functools.cache
def _adapted_class(base: type) -> type:
    if issubclass(base, Adapted):
        return base
    return type(f"Adapted{base.__name__}", (Adapted, base), {})


class Adapted:
    """Stands before the layer's own class, which still does the collectives around the matmul."""

    def factors(self: Any, suffix: str = "") -> tuple[Tensor, Tensor]:
        """A and B. Each rank sees a part of the whole factor's gradient, so backward sums it."""
        A, B = getattr(self, f"lora_A{suffix}"), getattr(self, f"lora_B{suffix}")
        if self.lora_sharded is None or self.tp_group.size() == 1:
            return A, B
        share = tensor_parallel.copy_to_tensor_model_parallel_region
        if self.lora_sharded == "lora_A":
            return A, share(B, self.tp_group)
        return share(A, self.tp_group), B

    def _forward_impl(
        self: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        allreduce_dgrad: bool = False,
        sequence_parallel: bool = False,
        **_: Any,
    ) -> Tensor:
        A, B = self.factors()
        if allreduce_dgrad:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, self.tp_group)
        # Before the gather, so that backward keeps only this rank's tokens.
        low = F.linear(input, A)
        if sequence_parallel:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            input, low = gather(input, group=self.tp_group), gather(low, group=self.tp_group)
        if recipe := recipe_of(self):  # The factors are never quantised.
            out = whole_product(input, weight, bias, False, False, None, recipe)
        else:
            out = F.linear(input, weight, bias)
        if not self.lora_fusion:
            return out + F.linear(low * self.lora_scale, B)
        # The second matmul accumulates into the first. Adding B A to a half-precision weight
        # instead would round a small update away.
        out = torch.addmm(out.flatten(0, -2), low.flatten(0, -2), B.T, alpha=self.lora_scale)
        return out.unflatten(0, input.shape[:-1])

    def sharded_state_dict(
        self: Any, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        name = self.lora_sharded
        axes = {"lora_A": {"lora_A": 1, "weight": 1}, "lora_B": dict.fromkeys(BY_ROW, 0), None: {}}
        if isinstance(self, TEGroupedLinear):
            state = self._sharded_state_dict_grouped(axes[name], prefix, sharded_offsets, metadata)
        else:
            state = make_sharded_tensors_for_checkpoint(
                self.state_dict(keep_vars=True),
                prefix,
                axes[name],
                sharded_offsets,
                tp_group=self.tp_group,
                dp_cp_group=metadata["dp_cp_group"],
            )
        sizes = vars(self)["lora_partition_sizes"]
        for key in [key for key in state if sizes and key.startswith(f"{prefix}{name}")]:
            state[key] = _split_tensor_factory(state[key], sizes, [*map(str, range(len(sizes)))], 0)
        return state
