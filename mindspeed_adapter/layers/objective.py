"""Losses that do not depend on how the tokens are shared among ranks."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from megatron.core import mpu
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.utils import get_pg_size, unwrap_model
from torch import Tensor

from mindspeed_adapter.layers.token_layout import is_contiguous


def over_whole_sequences(loss_func: Callable, model: Any, config: Any) -> Callable:
    """Wrap a script's loss, which returns its shard's sum, token count and report."""
    groups = getattr(unwrap_model(model), "pg_collection", None)
    group = mpu.get_context_parallel_group() if groups is None else groups.cp

    def whole_loss(output: Tensor) -> Any:
        outputs = loss_func(output)
        if len(outputs) != 3:  # The older form is a mean already, made as the script sees fit.
            return outputs
        loss, count, report = outputs
        if not config.calculate_per_token_loss:
            # The schedule divides by the count, and gradients are then averaged over the group.
            loss, count = loss * group.size(), summed(count.to(loss.device), group)
        pair = report.get("lm loss") if isinstance(report, dict) else None
        if not model.training and isinstance(pair, Tensor) and pair.numel() == 2:
            # Under --sft, evaluation takes the ratio on each rank.
            report = report | {"lm loss": summed(pair, group)}
        return loss, count, report

    return whole_loss


def summed(x: Tensor, group: Any) -> Tensor:
    dist.all_reduce(total := x.detach().clone(), group=group)
    return total


def unpack_samples(
    unflatten: Callable, layer: Any, hidden: Tensor, padding: Tensor | None, params: Any
) -> tuple:
    """Packed [T, 1, H] as [S, B, H], for an expert layer that balances each sample by itself.

    Where a rank holds a slice of the packed sequence, it trades that for a slice of each sample.
    """
    local = _local_samples(layer, params)
    slices = math.prod(group.size() for group in _slicing_groups(layer))
    if local is None or len(hidden) * slices <= local.tokens_per_sample:  # Or it is one sample.
        return unflatten(packed_seq_params=None)
    padding = None if padding is None else _gathered(layer, padding.T).T
    hidden, padding, *rest = unflatten(
        hidden_states=_gathered(layer, hidden), padding_mask=padding, packed_seq_params=local
    )
    padding = None if padding is None else _own_slice(layer, padding.T).T
    return _own_slice(layer, hidden), padding, *rest


def repack_samples(
    reflatten: Callable, layer: Any, output: Tensor, params: Any, count: int | None
) -> Tensor:
    """The inverse of `unpack_samples`."""
    if count is None:
        return output
    local = _local_samples(layer, params)
    whole = reflatten(output=_gathered(layer, output), packed_seq_params=local)
    return _own_slice(layer, whole)


def _local_samples(layer: Any, params: Any) -> SimpleNamespace | None:
    length = getattr(params, "tokens_per_sample", None)
    is_needed = layer.is_moe_layer and "seq_aux_loss" in layer.config.moe_router_load_balancing_type
    if length is None or not is_needed:
        return None
    group = layer.pg_collection.cp
    share = length if group in _slicing_groups(layer) else length // get_pg_size(group)
    return SimpleNamespace(tokens_per_sample=share)


def _slicing_groups(layer: Any) -> list[Any]:
    """The groups that split a packed sequence with no regard to its samples, innermost first."""
    groups = layer.pg_collection
    slices = ((groups.tp, layer.config.sequence_parallel), (groups.cp, is_contiguous()))
    return [group for group, is_sliced in slices if is_sliced and get_pg_size(group) > 1]


def _gathered(layer: Any, x: Tensor) -> Tensor:
    """Its backward sums the ranks' gradients, each of which is zero outside its own slice."""
    for group in _slicing_groups(layer):
        x = gather_from_sequence_parallel_region(x, group=group)
    return x


def _own_slice(layer: Any, x: Tensor) -> Tensor:
    for group in reversed(_slicing_groups(layer)):
        x = x.chunk(group.size())[group.rank()].clone()
    return x
