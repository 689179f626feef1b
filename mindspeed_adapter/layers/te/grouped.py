"""Experts whose weights are numbered, in one layer for all of a rank's."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from mindspeed_adapter.layers.experts import Grouped, Linears, add_biases
from mindspeed_adapter.layers.te.linear import (
    LOCAL_CLASSES,
    PARTITION_DIMS,
    BaseLinear,
    local_linear,
    refuse_options,
)
from mindspeed_adapter.ops.grouped_matmul import Groups
from mindspeed_adapter.platforms.devices import upload


class TEGroupedLinear(BaseLinear):
    """It has `weight0`, `weight1` and so on. The token dispatcher does all its collectives."""

    def __init__(
        self,
        num_gemms: int,
        input_size: int,
        output_size: int,
        *,
        parallel_mode: str | None,
        config: Any,
        init_method: Callable,
        bias: bool,
        skip_bias_add: bool,
        is_expert: bool = False,
        pg_collection: Any = None,
        **others: Any,
    ) -> None:
        super().__init__()
        refuse_options(self, others | {"is_expert=False": not is_expert})
        self.config, self.num_gemms, self.is_expert = config, num_gemms, True
        self._pg_collection = pg_collection or ProcessGroupCollection.use_mpu_process_groups()
        self.tp_group = self._tp_group = self._pg_collection.expt_tp
        self.local_class = LOCAL_CLASSES.get(str(parallel_mode))
        sizes = (input_size, output_size * (1 if parallel_mode else self.tp_group.size()))
        options = {"config": config, "init_method": init_method, "bias": bias, "is_expert": True}
        if others.get("tp_comm_buffer_name") == "fc1" and config.gated_linear_unit:
            options["stride"] = 2  # A rank holds its part of the gate, and of the other half.
        experts = [
            local_linear(parallel_mode or "column", *sizes, tp_group=self.tp_group, **options)
            for _ in range(num_gemms)
        ]
        for kind in ("weight", "bias"):
            for index, expert in enumerate(experts):
                self.register_parameter(f"{kind}{index}", getattr(expert, kind))
        if parallel_mode is None:
            for parameter in self.parameters():
                vars(parameter)["tensor_model_parallel"] = False
        self.use_bias, self.te_return_bias = bias, bias and skip_bias_add
        self.out_features, self.in_features = experts[0].weight.shape
        self.explicit_expert_comm = experts[0].explicit_expert_comm
        self.parallel_mode = None if self.explicit_expert_comm else parallel_mode
        self.tp_size, self.sequence_parallel = 1, False

    def forward(self, x: Tensor | None = None, m_splits: Sequence[int] | Tensor = ()) -> Any:
        """x: [M, in_features], with `m_splits` rows for each expert. Without x, returns itself."""
        if x is None:
            return self
        counts = torch.as_tensor(m_splits)
        groups = Groups(counts.tolist(), upload(counts.long(), x.device))
        linears = Linears(self.experts(slice(None)), groups)
        if self.te_return_bias:
            return linears.multiply(x), list(linears.biases)
        return linears(x)

    def experts(self, which: slice) -> list[tuple[Any, str]]:
        return [(self, str(index)) for index in range(self.num_gemms)[which]]

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        axes = PARTITION_DIMS[self.local_class]
        return self._sharded_state_dict_grouped(axes, prefix, sharded_offsets, metadata)

    def _sharded_state_dict_grouped(
        self, axes: dict | None, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Each expert's tensors are stored as a sequential expert's are."""
        states: list[dict] = [{"_extra_state": None} for _ in range(self.num_gemms)]
        for name, parameter in self.named_parameters(recurse=False):
            kind, index, _ = re.split(r"(\d+)$", name)
            states[int(index)][kind] = parameter
        ep, replica = self._pg_collection.ep, self._pg_collection.expt_dp.rank()
        sharded = {}
        for local, state in enumerate(states):
            number, offsets = ep.rank() * self.num_gemms + local, sharded_offsets
            if not (is_alone := metadata.get("singleton_local_shards")):
                offsets = (*offsets, (len(offsets), number, ep.size() * self.num_gemms))
            entries = make_sharded_tensors_for_checkpoint(
                state,
                "",
                axes,
                offsets,
                tp_group=self.tp_group,
                dp_cp_group=metadata["dp_cp_group"],
            )
            replace_prefix_for_sharding(entries, "", f"{number}.{prefix}" if is_alone else prefix)
            for kind, entry in entries.items():
                entry.replica_id = (*entry.replica_id[:2], replica)
                suffix = "" if kind == "_extra_state" and not local else local
                sharded[f"{prefix}{kind}{suffix}"] = entry
        return sharded


# They keep this method when a framework replaces the base class's with one for whole weights.
class TEColumnParallelGroupedLinear(TEGroupedLinear):
    sharded_state_dict = TEGroupedLinear.sharded_state_dict

    def __init__(self, num_gemms: int, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(num_gemms, input_size, output_size, parallel_mode="column", **options)


class TERowParallelGroupedLinear(TEGroupedLinear):
    sharded_state_dict = TEGroupedLinear.sharded_state_dict

    def __init__(self, num_gemms: int, input_size: int, output_size: int, **options: Any) -> None:
        super().__init__(num_gemms, input_size, output_size, parallel_mode="row", **options)


class NumberedExperts(Grouped, TEGroupedMLP):
    """Megatron's module for these layers, computed as `GroupedExperts` is."""

    def linears(self, name: str, which: slice, groups: Groups, defer: bool) -> torch.nn.Module:
        linear = getattr(self, name)
        if type(linear).forward is not TEGroupedLinear.forward:
            return _Wrapped(linear, range(self.num_local_experts), which, groups)
        return Linears(linear().experts(which), groups, defer)


class _Wrapped(torch.nn.Module):
    """A layer that a framework's LoRA has wrapped. It is given no rows for the other experts."""

    bias_scale: Tensor | float = 1.0

    def __init__(self, linear: Any, experts: range, which: slice, groups: Groups) -> None:
        super().__init__()
        sizes = dict(zip(experts[which], groups.sizes, strict=True))
        self.linear, self.which, self.groups = linear, which, groups
        self.splits = [sizes.get(expert, 0) for expert in experts]

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        out, biases = self.linear(x, self.splits)
        if biases is not None:
            out = add_biases(out, biases[self.which], self.groups, self.bias_scale)
        return out, None
