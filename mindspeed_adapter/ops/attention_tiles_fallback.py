"""Tiles of attention on any device, with each query's log-sum-exp."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.attention_blocks import Plan, by_group, by_position, draw_seed
from mindspeed_adapter.ops.attention_tiles import Options, Tiles
from mindspeed_adapter.ops.dispatch import at_least_fp32


def forward(
    query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, options: Options
) -> tuple[Tensor, Tensor, int]:
    """query: [Sq, B, N, D], the tiles' rows end to end. key, value: likewise, their columns.

    Returns the output [Sq, B, N, Dv] and the log-sum-exp [Sq, B, N], both in at least fp32, and
    what `backward` needs to repeat the dropout.
    """
    seed = draw_seed(query.device, options.dropout)
    results = []
    for rows, columns, plan in _plans(tiles, options, seed):
        q, k, v = query[rows], key[columns], value[columns]
        results.append((_flash if _has_flash(q, k, v, plan) else _blocks)(q, k, v, plan))
    out, lse = (torch.cat(each) for each in zip(*results, strict=True))
    return out, lse, seed


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    tiles: Tiles,
    options: Options,
    replay: int,
) -> list[Tensor]:
    """The tiles' share of dQ, dK and dV. `out` and `lse` are over all keys, in any tile."""
    results = []
    for rows, columns, plan in _plans(tiles, options, replay):
        q, k, v = query[rows], key[columns], value[columns]
        run = _flash_backward if _has_flash(q, k, v, plan) else _blocks_backward
        results.append(run(q, k, v, out[rows], lse[rows, ..., None], grad[rows], plan))
    return [torch.cat(each) for each in zip(*results, strict=True)]


def _plans(tiles: Tiles, options: Options, seed: int) -> Iterator[tuple[slice, slice, Plan]]:
    rows, columns = (pairwise(accumulate([0, *x.lengths])) for x in (tiles.rows, tiles.columns))
    for number, (queries, keys) in enumerate(zip(rows, columns, strict=True)):
        is_cut = tiles.window is not None and tiles.window < keys[1] - keys[0] - 1
        window = tiles.window if is_cut else None
        noise = (options.dropout, seed + number)
        plan = Plan(options.scale, tiles.causal, window, None, *noise, options.softcap)
        yield slice(*queries), slice(*keys), plan


def _has_flash(query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> bool:
    is_plain = plan.window is None and not (plan.dropout or plan.softcap)
    fits = value.shape[-1] <= key.shape[-1] and (len(query) == len(key) or not plan.causal)
    return query.device.type == "cpu" and is_plain and fits


def _for_flash(query: Tensor, key: Tensor, *others: Tensor) -> list[Tensor]:
    """Each as [B * G, N / G, S, D]. A group's keys and values are broadcast, not copied."""
    groups, width = key.shape[2:]
    shaped = []
    for x in (query, key, *others):
        x = at_least_fp32(F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x)
        x = x.unflatten(2, (groups, -1)).flatten(1, 2).permute(1, 2, 0, 3)
        shaped.append(x.expand(-1, query.shape[2] // groups, -1, -1))
    return shaped


def _from_flash(x: Tensor, like: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3).reshape(*like.shape[:3], -1)[..., : like.shape[-1]]


def _flash(query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    # torch's public attention does not return the log-sum-exp. This is its CPU kernel.
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *_for_flash(query, key, value), is_causal=plan.causal, scale=plan.scale
    )
    out = _from_flash(out, query)[..., : value.shape[-1]]
    return out, _from_flash(lse[..., None], query)[..., 0]


def _flash_backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad: Tensor, plan: Plan
) -> tuple[Tensor, ...]:
    q, k, v, o, g = _for_flash(query, key, value, out, grad)
    sums = lse.reshape(len(lse), *q.shape[:2]).permute(1, 2, 0)
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        g, q, k, v, o, sums, 0.0, plan.causal, scale=plan.scale
    )
    dk, dv = dk.sum(1, keepdim=True), dv.sum(1, keepdim=True)
    return _from_flash(dq, query), _from_flash(dk, key), _from_flash(dv, value)


def _blocks(query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    q, k, v = (by_group(x, key.shape[2]) for x in (query, key, value))
    out, lse = q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(*q.shape[:-1], 1)
    for rows, columns, scores, keep in plan.scores(q, k[:, :, :, 0]):
        sums = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(sums).exp_()
        if keep is not None:
            weights *= keep
        out[:, :, rows] = (weights @ v[:, :, columns, 0]).unflatten(2, (-1, q.shape[3]))
        lse[:, :, rows] = sums.unflatten(2, (-1, q.shape[3]))
    return by_position(out, q), by_position(lse, q)[..., 0]


def _blocks_backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad: Tensor, plan: Plan
) -> tuple[Tensor, ...]:
    q, k, v, o, sums, g = (by_group(x, key.shape[2]) for x in (query, key, value, out, lse, grad))
    blocks = (
        (rows, columns, scores.sub_(sums[:, :, rows].flatten(2, 3)).exp_(), keep)
        for rows, columns, scores, keep in plan.scores(q, k[:, :, :, 0])
    )
    grads = plan.gradients(blocks, q, k, v, g, (o * g).sum(-1, keepdim=True))
    return tuple(by_position(each, q) for each in grads)
