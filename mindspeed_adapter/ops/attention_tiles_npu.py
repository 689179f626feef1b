"""Tiles of attention on torch_npu's fused kernel, with its softmax statistics."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.ops.attention_npu import (
    BAND,
    CAUSAL_FROM_END,
    MAX_SEQUENCES,
    compressed_mask,
)
from mindspeed_adapter.ops.attention_tiles import Options, Tiles

LANES = 8  # The kernel stores each statistic this many times.


def forward(
    query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, options: Options
) -> tuple[Tensor, Tensor, list]:
    """See `attention_tiles_fallback.forward`."""
    outs, sums, replay = [], [], []
    for rows, columns, arguments in _calls(tiles, query, options):
        inputs = _flat(arguments, query[rows], key[columns], value[columns])
        out, maximum, total, _, *random = torch.ops.npu.npu_fusion_attention(
            *inputs, scale=options.scale, **arguments
        )
        lse = maximum[..., 0] + total[..., 0].log()
        sums.append(lse[:, None] if _is_packed(arguments) else lse.permute(2, 0, 1))
        outs.append(out.view(len(out), *query.shape[1:3], -1))
        replay.append(random)
    return _joined(outs), _joined(sums), replay


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    tiles: Tiles,
    options: Options,
    replay: list,
) -> list[Tensor]:
    """See `attention_tiles_fallback.backward`."""
    results = []
    calls = zip(_calls(tiles, query, options), replay, strict=True)
    for (rows, columns, arguments), (seed, offset, count) in calls:
        inputs = (query[rows], key[columns], value[columns])
        *flat, attended = _flat(arguments, *inputs, grad[rows], out[rows])
        # The kernel computes exp(score - maximum) / sum, so the log-sum-exp and 1 will do.
        maximum = _lanes(lse[rows, 0] if _is_packed(arguments) else lse[rows].permute(1, 2, 0))
        grads = torch.ops.npu.npu_fusion_attention_grad(
            *flat,
            softmax_max=maximum,
            softmax_sum=torch.ones_like(maximum),
            attention_in=attended,
            scale_value=options.scale,
            seed=seed,
            offset=offset,
            numels=count,
            **arguments,
        )
        results.append([each.view(x.shape) for each, x in zip(grads, inputs, strict=False)])
    return [_joined(list(each)) for each in zip(*results, strict=True)]


def merge(before: Tensor, before_lse: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Join two parts of one softmax. Outputs: [S, B, N, Dv]. Log-sum-exps: [S, B, N]. All fp32."""
    # The kernel would subtract -inf from -inf, for rows that have seen no key yet.
    first, second = (_lanes(x.permute(1, 2, 0)) for x in (before_lse.clamp(min=-1e30), lse))
    ones = torch.ones_like(first)
    joined, maximum, total = torch.ops.npu.npu_ring_attention_update(
        before.flatten(2), first, ones, out.flatten(2), second, ones
    )
    return joined.view(out.shape), (maximum[..., 0] + total[..., 0].log()).permute(2, 0, 1)


def _lanes(statistic: Tensor) -> Tensor:
    return statistic[..., None].expand(*statistic.shape, LANES).contiguous()


def _calls(
    tiles: Tiles, query: Tensor, options: Options
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Each call's queries, keys and arguments. One call takes only so many sequences."""
    queries, keys = tiles.rows.lengths, tiles.columns.lengths
    common: dict[str, Any] = {"head_num": query.shape[2], "keep_prob": 1 - options.dropout}
    if tiles.causal or tiles.window is not None:
        common |= {"atten_mask": compressed_mask(query.device), "sparse_mode": CAUSAL_FROM_END}
    if tiles.window is not None:
        ahead = 0 if tiles.causal else max(queries)
        common |= {"sparse_mode": BAND, "pre_tockens": tiles.window, "next_tockens": ahead}
    if len(queries) == 1:
        yield slice(None), slice(None), common | {"input_layout": "SBH"}
        return
    # Without `softmax_layout` the statistics would be head-major within each sequence.
    common |= {"input_layout": "TND", "softmax_layout": "TND"}
    row = column = 0
    for start in range(0, len(queries), MAX_SEQUENCES):
        q, k = (list(accumulate(x[start : start + MAX_SEQUENCES])) for x in (queries, keys))
        ends = {"actual_seq_qlen": q, "actual_seq_kvlen": k}
        yield slice(row, row + q[-1]), slice(column, column + k[-1]), common | ends
        row, column = row + q[-1], column + k[-1]


def _is_packed(arguments: dict[str, Any]) -> bool:
    return arguments["input_layout"] == "TND"


def _flat(arguments: dict[str, Any], *tensors: Tensor) -> list[Tensor]:
    return [(x.squeeze(1) if _is_packed(arguments) else x.flatten(2)).contiguous() for x in tensors]


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces)
