"""The forward pass of Megatron's vocabulary-parallel embedding, with no wait for the device."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_adapter.ops.linear import embedding


def embed(layer: Any, ids: Tensor) -> Tensor:
    """ids: [B, S]. Returns [B, S, H], or [S / TP, B, H] under `reduce_scatter_embeddings`."""
    group, scatters = layer.tp_group, layer.reduce_scatter_embeddings
    ids = ids.T if scatters else ids
    if group.size() == 1:
        return embedding(ids, layer.weight)
    own = ids - layer.vocab_start_index
    is_elsewhere = (own < 0) | (own >= len(layer.weight))
    rows = embedding(own.masked_fill(is_elsewhere, 0), layer.weight)
    rows = rows.masked_fill(is_elsewhere[..., None], 0).contiguous()
    if scatters:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows, group=group)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(rows, group=group)
