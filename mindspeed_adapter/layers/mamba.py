"""Megatron's Mamba mixer and layer, on the adapter's operators."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.ssm import mamba_layer, mamba_mixer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.recompute import CheckpointWithoutOutput, through
from mindspeed_adapter.layers.token_layout import document_positions
from mindspeed_adapter.ops.gated_norm import gated_norm
from mindspeed_adapter.ops.ssd import Scan
from mindspeed_adapter.parallel.state_passing import context_parallel_conv, context_parallel_scan
from mindspeed_adapter.patching.swap import swapped


class GatedNorm(torch.nn.Module):
    """Takes the arguments of `mamba_ssm`'s, and has its one parameter."""

    tp_group: Any

    def __init__(self, size: int, group_size: int, device: Any, dtype: Any, **_: Any) -> None:
        super().__init__()
        self.groups = size // group_size
        self.weight = torch.nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    def forward(self, x: Tensor, gate: Tensor, eps: float) -> Tensor:
        return gated_norm(x, gate, self.weight, self.groups, eps)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple, metadata: dict) -> dict:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        own = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(
            own, prefix, {"weight": 0}, sharded_offsets, **groups
        )


class MambaMixer(mamba_mixer.MambaMixer):
    """Megatron's class makes, initialises and stores the parameters. Only `forward` is ours."""

    def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        sizes = {"d_conv": config.mamba_d_conv, "chunk_size": config.mamba_chunk_size}
        if config.mamba_expand is not None:
            sizes["expand"] = config.mamba_expand
        with swapped(
            mamba_mixer,
            HAVE_MAMBA_SSM=True,
            ExtendedRMSNorm=GatedNorm,
            MambaContextParallel=lambda **_: None,
        ):
            super().__init__(config, *args, **sizes, **kwargs)
        self.__dict__.pop("_inference_cache", None)  # Copies of weights, for decoding.

    train = torch.nn.Module.train  # Megatron's would refresh them.

    def forward(
        self, hidden_states: Tensor, inference_context: Any = None, packed_seq_params: Any = None
    ) -> tuple[Tensor, Tensor | None]:
        """hidden_states: [S / CP, B, H], and / TP under sequence parallelism. Returns the same."""
        if inference_context is not None:
            raise AdapterError("Mamba layers keep no cache. To generate, run `export-hf` first.")
        group, inner, heads = self.pg_collection.cp, self.d_inner_local_tp, self.nheads_local_tp
        state = self.ngroups_local_tp * self.d_state
        projected, _ = self.in_proj(hidden_states)
        gate, xBC, dt = projected.split((inner, inner + 2 * state, heads), -1)
        positions = document_positions(
            self.config, projected, packed_seq_params, group, self.training
        )

        xBC = context_parallel_conv(
            xBC, self.conv1d_weight.squeeze(1), self.conv1d_bias, positions, group
        )
        x, B, C = xBC.split((inner, state, state), -1)
        scan = Scan(
            x.unflatten(-1, (heads, -1)),
            F.softplus(dt.float() + self.dt_bias),
            -self.A_log.float().exp(),
            B.unflatten(-1, (-1, self.d_state)),
            C.unflatten(-1, (-1, self.d_state)),
            self.D,
            self.chunk_size,
            None if positions is None else positions == 0,
        )
        scanned, eps = context_parallel_scan(scan, group).flatten(2), self.config.mamba_norm_epsilon
        discards = self.config.recompute_activation_function
        return through(self.out_proj, self.norm, scanned, gate, eps, discards=discards)


class MambaLayer(mamba_layer.MambaLayer):
    """Adds the recomputation of its norm."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        config = self.config
        is_selected = config.recompute_granularity == "selective"
        if not (config.recompute_norm or (is_selected and "layernorm" in config.recompute_modules)):
            return super().forward(*args, **kwargs)
        discarded = CheckpointWithoutOutput()
        with swapped(self.norm, forward=partial(discarded.checkpoint, self.norm.forward)):
            out = super().forward(*args, **kwargs)
        discarded.discard_output_and_register_recompute(out)
        return out
