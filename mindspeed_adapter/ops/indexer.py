"""An indexer's choice of keys and its loss. A score is the sum over heads of w * relu(q . k)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_adapter.ops.dispatch import HALF, at_least_fp32, recomputed, use_kernel
from mindspeed_adapter.ops.sparse_attention import block_rows, flat_rows


class Span(NamedTuple):
    """Consecutive queries of one document."""

    rows: range
    position: int  # Of the first, in the document.
    first_key: int  # The document's.


@torch.no_grad()
def choose_keys(
    q: Tensor, k: Tensor, w: Tensor, spans: Iterable[Span], top_k: int, ratio: int = 1
) -> Tensor:
    """q: [S, B, H, D]. k: [T, B, D]. w: [S, B, H], in fp32. A key stands for `ratio` tokens.

    Returns [S, B, min(top_k, T)] in int32: the best keys that end at or before a query, then -1s.
    """
    count = min(top_k, len(k))
    limits = {
        "half precision": q.dtype in HALF,
        "at most 64 heads of 128": q.shape[2] <= 64 and q.shape[3] == 128,
        "a top-k to 2048, or a multiple of 1024 to 8192": top_k <= 2048
        or top_k in range(0, 8193, 1024),
        "a key for each token": ratio == 1,
    }
    on_npu = use_kernel("the indexer", q, limits)
    out = q.new_full((*q.shape[:2], count), -1, dtype=torch.int32)
    columns = torch.arange(len(k), device=q.device)
    k = k.transpose(0, 1) if on_npu else at_least_fp32(k).transpose(0, 1).contiguous()
    for rows, position, first in spans:
        widest = q.shape[1] * q.shape[2] * (position + len(rows))
        step = len(rows) if on_npu else block_rows(widest // 2 + 1, q.device)
        for at in range(0, len(rows), step):
            own, before = slice(rows[at], rows[at : at + step].stop), position + at
            last = before + own.stop - own.start
            seen = torch.arange(before + 1, last + 1, device=q.device)[:, None, None] // ratio
            keys = k[:, first : first + last // ratio]
            if (width := keys.shape[1]) <= count:
                best = columns[:width]
            elif on_npu:
                best = _kernel(q[own], keys, w[own], count)
            else:
                scores = _scores(q[own], keys, w[own])
                scores.masked_fill_(columns[:width] >= seen, -torch.inf)
                best = scores.topk(count, sorted=(before + 1) // ratio < count).indices
            width = min(width, count)
            out[own, :, :width] = torch.where(columns[:width] < seen, best + first, -1)
    return out


def _scores(q: Tensor, keys: Tensor, w: Tensor) -> Tensor:
    """keys: [B, T, D]. Returns [S, B, T]."""
    products = (q.transpose(0, 1).flatten(1, 2).to(keys.dtype) @ keys.mT).relu_()
    scores = w.transpose(0, 1)[:, :, None] @ products.unflatten(1, (len(q), -1))
    return scores.squeeze(2).transpose(0, 1)


def _kernel(q: Tensor, keys: Tensor, w: Tensor, count: int) -> Tensor:
    inputs = (x.contiguous() for x in (q.transpose(0, 1), keys[:, :, None], w.transpose(0, 1)))
    # In this mode, the last query sees the last key.
    best, _ = torch.ops.npu.npu_lightning_indexer(*inputs, sparse_count=count, sparse_mode=3)
    return best.squeeze(2).transpose(0, 1)


def indexer_loss(q: Tensor, k: Tensor, w: Tensor, indices: Tensor, attention: Tensor) -> Tensor:
    """Each query's KL divergence from `attention` [S, B, K] to its scores' softmax: [S, B].

    Both are normalised over the chosen keys.
    """
    step = block_rows(indices.shape[2] * max(q.shape[2:]), q.device)
    flat = (*(x.flatten(0, 1) for x in (q, w, attention, indices < 0)), flat_rows(indices))
    table = at_least_fp32(k).flatten(0, 1)
    losses = [
        recomputed(_divergence, table, *block)
        for block in zip(*(x.split(step) for x in flat), strict=True)
    ]
    return torch.cat(losses).view(indices.shape[:2])


def _divergence(
    table: Tensor, q: Tensor, w: Tensor, attention: Tensor, is_absent: Tensor, rows: Tensor
) -> Tensor:
    keys = table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
    scores = (w[:, None] @ (q.to(keys.dtype) @ keys.mT).relu()).squeeze(1)
    # Finite, since the first queries of a document may have no key at all.
    logs = scores.masked_fill(is_absent, -1e30).log_softmax(-1)
    wanted = attention / attention.sum(-1, keepdim=True).clamp(min=1e-30)
    return (wanted * (wanted.clamp(min=1e-30).log() - logs)).sum(-1)
