"""The model's token layout, and the batches, angles and shifts that must follow it."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.parallel.layout import TokenLayout, orders
from mindspeed_adapter.platforms.devices import upload

# A scan needs each rank's tokens to follow the previous rank's. The default is Megatron's zigzag.
CONTIGUOUS_ALGORITHMS = ("mamba_cp_algo",)

# Megatron's helpers for batches, angles and shifts are given no config, so the choice is kept here.
_is_contiguous = False
_ends: WeakTensorKeyDictionary = WeakTensorKeyDictionary()
_last_freqs: tuple[Tensor, tuple, Tensor] | None = None


def choose_layout(config: Any) -> None:
    """The one place where the layout is decided. It runs when a model is built."""
    global _is_contiguous
    if config.context_parallel_size > 1:
        _is_contiguous = asks_for_slices(config)


def asks_for_slices(config: Any) -> bool:
    is_general = config.attention_mask_type == "general"
    is_asked = is_general or config.context_parallel_algo in CONTIGUOUS_ALGORITHMS
    return bool(is_asked or config.linear_attention_freq) and config.context_parallel_size > 1


def is_contiguous() -> bool:
    """Whether each rank holds one slice of a sequence, packed or not, and not the zigzag."""
    return _is_contiguous


def token_layout(length: int, group: Any, cu_seqlens: Tensor | None = None) -> TokenLayout:
    """The layout of `length` tokens in all over a context-parallel group, or None."""
    ends = () if cu_seqlens is None else _on_host(cu_seqlens)
    return _layout(length, get_pg_size(group), ends, _is_contiguous)


_layout = functools.lru_cache(64)(TokenLayout.of)


def forget_cu_seqlens() -> None:
    """A collective can refill a tensor without changing its version, so trust it for one pass."""
    _ends.clear()


def _on_host(cu_seqlens: Tensor) -> tuple[int, ...]:
    """Every layer asks, and only the first has to wait for the device."""
    version = None if cu_seqlens.is_inference() else cu_seqlens._version
    known = _ends.get(cu_seqlens)
    if known is None or version is None or known[0] != version:
        known = _ends[cu_seqlens] = (version, tuple(cu_seqlens.flatten().tolist()))
    return known[1]


def get_cu_seqlens(params: Any, side: str = "q") -> Tensor | None:
    """Where the documents of a `PackedSeqParams` lie, with any padding at their ends."""
    if params is None:
        return None
    padded = getattr(params, f"cu_seqlens_{side}_padded")
    return getattr(params, f"cu_seqlens_{side}") if padded is None else padded


def cp_shard(x: Tensor, dim: int, group: Any, cu_seqlens: Tensor | None = None) -> Tensor:
    """This rank's part of a whole sequence."""
    layout = token_layout(x.shape[dim], group, cu_seqlens)
    return x.index_select(dim, _positions(layout, get_pg_rank(group), x.device))


@functools.lru_cache(64)
def _positions(layout: TokenLayout, rank: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # It outlives the call, and training may use it next.
        return upload(layout.positions([rank]), device)


@functools.lru_cache(64)
def _positions_in_documents(layout: TokenLayout, rank: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return upload(layout.positions_in_documents(rank), device)


def check_documents(config: Any, is_training: bool) -> None:
    """For a layer that has been given none: they must not have been lost on the way."""
    if is_training and config.reset_attention_mask:
        raise AdapterError(
            "--reset-attention-mask is set, but the script gave the model no documents. "
            "Pass the batch's cu_seqlens as packed_seq_params, as pretrain_gpt.py does."
        )


def document_positions(
    config: Any, x: Tensor, params: Any, group: Any, is_training: bool
) -> Tensor | None:
    """How far into its document each token of x [S, B, ...] lies. None if it is not packed."""
    if params is None:
        check_documents(config, is_training)
        return None
    cu_seqlens = get_cu_seqlens(params)
    if cu_seqlens is None or x.shape[1] != 1 or params.local_cp_size is not None:
        raise AdapterError(
            "This layer needs a packed sequence's cu_seqlens_q, batch 1, and no local_cp_size."
        )
    layout = token_layout(len(x) * get_pg_size(group), group, cu_seqlens)
    return _positions_in_documents(layout, get_pg_rank(group), x.device)


def shard_batch(batch: dict[str, Any], group: Any) -> dict[str, Any]:
    """Keep this rank's tokens of each [B, S] entry. Offsets, a row to a sample, stay whole."""
    cu_seqlens = batch.get("cu_seqlens_padded")
    cu_seqlens = batch.get("cu_seqlens") if cu_seqlens is None else cu_seqlens
    rows = [None] if cu_seqlens is None else list(torch.atleast_2d(cu_seqlens))
    for name, x in batch.items():
        if isinstance(x, Tensor) and x.dim() > 1 and not name.startswith("cu_seqlens"):
            dim = 2 if name == "attention_mask" else 1
            samples = zip(x.chunk(len(rows)), rows, strict=True)
            batch[name] = torch.cat([cp_shard(each, dim, group, row) for each, row in samples])
    return batch


def packed_freqs(freqs: Tensor, tokens: int, cu_seqlens: Tensor, group: Any) -> Tensor:
    """The rotary angles of a rank's `tokens`, from a table [at least the longest document, ...].

    As in Megatron, a table as long as the packed sequence has a row for each token. Angles that
    the caller has picked for this rank's tokens are returned as they are.
    """
    global _last_freqs
    layout = token_layout(tokens * get_pg_size(group), group, cu_seqlens)
    # The same tensor for every layer lets the fused operator reuse its cosines and sines.
    key = (layout, torch.is_inference_mode_enabled())
    last = _last_freqs
    if freqs.requires_grad or last is None or last[0] is not freqs or last[1] != key:
        picked, used = freqs, _on_host(cu_seqlens)[-1]
        if len(freqs) != tokens or (tokens != used and _is_table(freqs)):
            index = _freq_rows(layout, get_pg_rank(group), len(freqs), used, freqs.device)
            picked = freqs.index_select(0, index)
        last = _last_freqs = (freqs, key, picked)
    return last[2]


def _is_table(freqs: Tensor) -> bool:
    """Whether row i has the angles of position i, which are i times those of position 1.

    Lengths cannot tell a table from picked angles, but values can. Picked angles have that form
    only if the positions are 0, 1, 2 and so on, and then either reading gives the same angles.
    """
    rows = freqs.detach().flatten(1).float()
    if len(rows) < 2:
        return True
    steps = rows.diff(dim=0, prepend=-rows[1:2]) - rows[1]
    return bool(steps.abs().amax() < rows[1].abs().amax() / 2)


@functools.lru_cache(64)
def _freq_rows(
    layout: TokenLayout, rank: int, rows: int, used: int, device: torch.device
) -> Tensor:
    lengths = (b - a for a, b in zip((0, *layout.ends), layout.ends, strict=False) if b <= used)
    if (longest := max(lengths, default=0)) > rows:
        raise AdapterError(
            f"A packed document has {longest} tokens, but there are rotary angles for {rows}. "
            "Set max_seqlen_q and max_seqlen_kv to the longest document's length."
        )
    with torch.inference_mode(False):
        index = layout.positions([rank]) if rows == used else layout.positions_in_documents(rank)
        # Only padding after the packed sequence can exceed the table.
        return upload(index.clamp_(max=rows - 1), device)


def shift_left(x: Tensor, dim: int, group: Any, cu_seqlens: Tensor | None) -> Tensor:
    """Give each token its successor's value, or 0 at a document's end.

    Returns this rank's part. It gathers `x`: one number a token.
    """
    size = get_pg_size(group)
    whole = x.movedim(dim, 0).contiguous()
    layout = token_layout(len(whole) * size, group, cu_seqlens)
    if size > 1:
        part, whole = whole, whole.new_empty(len(whole) * size, *whole.shape[1:])
        dist.all_gather_into_tensor(whole, part, group)
        whole = whole.index_select(0, orders(layout, range(size), x.device)[0])
    last = upload(torch.tensor(layout.ends) - 1, x.device)
    whole = whole.roll(-1, 0).index_fill_(0, last, 0).movedim(0, dim)
    return cp_shard(whole, dim, group, cu_seqlens)
