"""The gated delta net, which stands in a transformer layer where attention would."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.ssm.utils import _split_tensor_factory
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.sharded import Sharded, Weight
from mindspeed_adapter.layers.token_layout import document_positions
from mindspeed_adapter.ops.dispatch import recomputed
from mindspeed_adapter.ops.rms_norm import rms_norm
from mindspeed_adapter.parallel.state_passing import (
    context_parallel_conv,
    context_parallel_delta_rule,
)

SECTIONS = ("query", "key", "value", "z", "beta", "alpha")


class GatedDeltaNet(Sharded):
    """Its parameters are named and split as those of Megatron's, which needs CUDA.

    Only `norm` differs: it holds the weight itself, as Hugging Face does, and Megatron's
    `out_norm` that less 1.
    """

    def __init__(self, config: Any, layer_number: int, pg_collection: Any, **_: Any) -> None:
        super().__init__(config, group := pg_collection.tp)
        self.layer_number, self.cp_group = layer_number, pg_collection.cp
        heads, hidden = config.linear_num_value_heads // group.size(), config.hidden_size
        keys = config.linear_num_key_heads // group.size() * config.linear_key_head_dim
        values = heads * config.linear_value_head_dim
        self.sizes = [keys, keys, values, values, heads, heads]
        shared = {"config": config, "bias": False, "skip_bias_add": True, "tp_group": group}
        self.in_proj = ColumnParallelLinear(
            hidden, sum(self.sizes) * group.size(), init_method=config.init_method, **shared
        )
        width = config.linear_conv_kernel_dim
        uniform = partial(torch.nn.init.uniform_, a=-(width**-0.5), b=width**-0.5)
        self.conv1d = Weight(config, group, uniform, 2 * keys + values, 1, width, is_split=True)
        vars(self.in_proj.weight)["partition_sizes"] = self.sizes
        vars(self.conv1d.weight)["partition_sizes"] = self.sizes[:3]
        self.dt_bias = self.parameter(torch.nn.init.ones_, heads, is_split=True)
        self.A_log = self.parameter(lambda x: x.uniform_(1, 16).log_(), heads, is_split=True)
        self.norm = Weight(config, group, torch.nn.init.ones_, config.linear_value_head_dim)
        self.out_proj = RowParallelLinear(
            values * group.size(),
            hidden,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            **shared,
        )

    def forward(self, hidden_states: Tensor, packed_seq_params: Any = None, **others: Any) -> tuple:
        """hidden_states: [S / CP, B, H], and / TP under sequence parallelism. Returns the same."""
        config, (keys, _, values, _, heads, _) = self.config, self.sizes
        if others.get("inference_context") is not None:
            raise AdapterError("A delta net keeps no cache. To generate, run `export-hf` first.")
        projected, _ = self.in_proj(hidden_states)
        mixed, z, beta, alpha = projected.split((2 * keys + values, values, heads, heads), -1)
        positions = document_positions(
            config, mixed, packed_seq_params, self.cp_group, self.training
        )
        filters = self.conv1d().squeeze(1)
        bias = filters.new_zeros(len(filters))
        mixed = context_parallel_conv(mixed, filters, bias, positions, self.cp_group)
        q, k, v = mixed.split((keys, keys, values), -1)
        out = context_parallel_delta_rule(
            *(x.unflatten(-1, (-1, config.linear_key_head_dim)) for x in (q, k)),
            v.unflatten(-1, (heads, -1)),
            -self.A_log.float().exp() * F.softplus(alpha.float() + self.dt_bias),
            beta.float().sigmoid(),
            group=self.cp_group,
            chunk=config.linear_chunk_size,
            starts=None if positions is None else positions == 0,
        )
        weight = self.norm()
        if not config.sequence_parallel:  # Each rank's heads give a part of its gradient.
            weight = tensor_parallel.copy_to_tensor_model_parallel_region(weight, self.tp_group)
        inputs = (out, z, weight, config.layernorm_epsilon)
        return self.out_proj(recomputed(_gated, *inputs))

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict:
        state = super().sharded_state_dict(prefix, *args, **kwargs)
        for name, count in (("in_proj", len(SECTIONS)), ("conv1d", 3)):
            key, sizes = f"{prefix}{name}.weight", self.sizes[:count]
            state[key] = _split_tensor_factory(state[key], sizes, SECTIONS[:count], 0)
        return state


def _gated(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [S, B, H, V]. Unlike in Mamba, the gate comes after the norm."""
    return rms_norm(x, weight, eps).flatten(2) * F.silu(gate)
