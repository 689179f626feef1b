"""Attention in which each query sees its own choice of keys. All heads share one key and value."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import HALF, at_least_fp32, use_kernel

LATENT, ROTARY = 512, 64  # The only widths that the NPU kernel has.


def sparse_attention(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, width: int, sinks: Tensor | None = None
) -> Tensor:
    """q: [S, B, N, D]. kv: [T, B, D], whose first `width` channels are the value. sinks: [N].

    indices: [S, B, K] in int32, rows of kv or -1. Without sinks, each query has a key, and the -1s
    come last. Returns [S, B, N, width].
    """
    limits = {
        "half precision": q.dtype in HALF,
        "a latent of 512 and a rotary width of 64": (width, q.shape[3])
        == (LATENT, LATENT + ROTARY),
        "a power of two of heads, to 128": q.shape[2] in [2**power for power in range(8)],
        "no sinks, for which it has no gradient": sinks is None,
    }
    if not use_kernel("sparse attention", q, limits):
        return _Sparse.apply(q, kv, indices, scale, width, sinks)
    (query, query_rope), (key, key_rope) = (
        [part.contiguous() for part in x.transpose(0, 1).split((LATENT, ROTARY), -1)]
        for x in (q, kv[:, :, None])
    )
    out, *_ = torch.ops.npu.npu_sparse_flash_attention(
        *(query, key, key, indices.transpose(0, 1)[:, :, None].contiguous(), scale),
        query_rope=query_rope,
        key_rope=key_rope,
        sparse_mode=0,
        attention_mode=2,
        return_softmax_lse=True,  # Its backward reads them.
    )
    return out.transpose(0, 1)


@torch.no_grad()
def attention_by_key(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sinks: Tensor | None = None
) -> Tensor:
    """The probabilities, summed over the heads: [S, B, K]."""
    sums = [probabilities.sum(1) for *_, probabilities in _blocks(q, kv, indices, scale, sinks)]
    return torch.cat(sums).view(indices.shape)


def block_rows(elements_a_row: int, device: torch.device) -> int:
    """A block stays in a CPU's cache. On a device it is large enough to hide the launches."""
    return max(1, 2 ** (20 if device.type == "cpu" else 27) // elements_a_row)


def flat_rows(indices: Tensor) -> Tensor:
    """Of a [T, B, D] tensor seen as [T * B, D]. Returns [S * B, K], with a real row for each -1."""
    samples = torch.arange(indices.shape[1], device=indices.device)[:, None]
    return (indices.clamp(min=0) * len(samples) + samples).flatten(0, 1)


def _blocks(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sinks: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Some queries' place, their keys' rows [b * K], keys [b, K, D] and probabilities [b, N, K]."""
    queries, table, count = q.flatten(0, 1), kv.flatten(0, 1), indices.shape[2]
    rows, is_absent = flat_rows(indices), indices.flatten(0, 1)[:, None] < 0
    step = block_rows(count * max(q.shape[2:]), q.device)
    for start in range(0, len(queries), step):
        own = slice(start, start + step)
        keys = table.index_select(0, picked := rows[own].flatten()).unflatten(0, (-1, count))
        scores = at_least_fp32((queries[own] * scale) @ keys.mT)
        scores.masked_fill_(is_absent[own], -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.to(scores).expand(len(keys), -1)[..., None]), -1)
        yield own, picked, keys, scores.softmax(-1)[..., :count]


class _Sparse(torch.autograd.Function):
    """It keeps its inputs alone, and gathers the keys again in backward."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, indices: Tensor, scale: float, width: int, sinks: Any
    ) -> Tensor:
        ctx.save_for_backward(q, kv, indices, sinks)
        ctx.scale = scale
        out = q.new_empty(*q.shape[:3], width)
        for own, _, keys, probabilities in _blocks(q, kv, indices, scale, sinks):
            torch.bmm(probabilities.to(q.dtype), keys[..., :width], out=out.flatten(0, 1)[own])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        q, kv, indices, sinks = ctx.saved_tensors
        grad, queries, width = grad.flatten(0, 1), q.flatten(0, 1), grad.shape[3]
        dq, dkv = torch.empty_like(queries), at_least_fp32(torch.zeros_like(kv.flatten(0, 1)))
        dsinks = None if sinks is None else at_least_fp32(torch.zeros_like(sinks))
        for own, picked, keys, p in _blocks(q, kv, indices, ctx.scale, sinks):
            terms = p * (grad[own] @ keys[..., :width].mT)
            mean = terms.sum(-1, keepdim=True)
            dscores = terms.addcmul_(p, mean, value=-1).mul_(ctx.scale).to(q.dtype)
            torch.bmm(dscores, keys, out=dq[own])
            # One product gives the gradient of a key and of its value.
            padded = torch.nn.functional.pad(grad[own], (0, q.shape[3] - width))
            dkeys = torch.cat((dscores, p.to(q.dtype)), 1).mT @ torch.cat((queries[own], padded), 1)
            dkv.index_add_(0, picked, dkeys.flatten(0, 1).to(dkv.dtype))
            if dsinks is not None:
                dsinks -= ((1 - p.sum(-1)) * mean[..., 0]).sum(0)
        dsinks = None if dsinks is None else dsinks.to(sinks.dtype)
        return dq.view(q.shape), dkv.view(kv.shape).to(kv.dtype), None, None, None, dsinks
