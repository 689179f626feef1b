"""Attention that is computed tile by tile: over packed documents, or keys that arrive in turn."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops import attention_tiles_fallback, attention_tiles_npu
from mindspeed_adapter.ops.attention_npu import kernel_limits
from mindspeed_adapter.ops.attention_tiles import Options, Spans, Tiles
from mindspeed_adapter.ops.dispatch import at_least_fp32, use_kernel


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    ends: Sequence[int],
    scale: float,
    causal: bool = True,
    window: int | None = None,
    dropout: float = 0.0,
    pad_value: bool = True,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`attention` within each document of a packed sequence, with no mask.

    query: [T, 1, N, D]. key: [T, 1, G, D]. value: [T, 1, G, Dv]. Returns [T, 1, N, Dv].
    ends: where each document ends, rising to T. A single document may have any batch.
    sinks: [N], for each head a further score in its softmax, which has no value.
    """
    documents = Spans([range(*pair) for pair in pairwise([0, *ends])])
    is_one = query.shape[1] == 1 or len(ends) == 1
    if not is_one or not all(documents.lengths) or not ends[-1] == len(query) == len(key):
        raise ValueError("packed attention needs a batch of 1, and ends that rise to its length")
    tiles = Tiles(causal, window, documents, documents)
    inputs = (x.contiguous() for x in (query, key, value))
    return _Packed.apply(*inputs, sinks, tiles, Options(scale, dropout, pad_value, softcap))


def _backend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Any:
    is_fused = use_kernel("attention", query, kernel_limits(query, key, value, options))
    return attention_tiles_npu if is_fused else attention_tiles_fallback


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tiles: Tiles,
        options: Options,
    ) -> Tensor:
        ctx.backend = _backend(query, key, value, options)
        out, lse, replay = ctx.backend.forward(query, key, value, tiles, options)
        if sinks is not None:  # With these two, backward needs nothing else of them.
            out, lse = out * (lse - sinks).sigmoid()[..., None], lse.logaddexp(sinks.to(lse))
        out = out.to(query.dtype)
        ctx.save_for_backward(sinks, query, key, value, out, lse)
        ctx.settings = (tiles, options, replay)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        grads = ctx.backend.backward(*saved, grad, *ctx.settings)
        return *grads, sinks_gradient(sinks, saved[-2], saved[-1], grad), None, None


def sinks_gradient(sinks: Tensor | None, out: Tensor, lse: Tensor, grad: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    dots = (at_least_fp32(out) * grad).sum(-1)
    return -((sinks - lse).exp() * dots).sum((0, 1)).to(sinks.dtype)


class TiledAttention:
    """One attention, whose tiles come in any order, each with keys of its own.

    `forward` every tile, and take the `result`. Later, `backward` every tile. Between the two it
    holds no tensor. All sums are in fp32.
    """

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, options: Options, fused_update: bool
    ) -> None:
        self.backend, self.options = _backend(query, key, value, options), options
        self.fused_update = fused_update and self.backend is attention_tiles_npu
        self.replays: dict[Tiles, Any] = {}
        self.out = at_least_fp32(query.new_zeros(())).new_zeros(*query.shape[:3], value.shape[-1])
        self.lse = self.out.new_full(query.shape[:3], -torch.inf)

    def forward(self, tiles: Tiles, query: Tensor, key: Tensor, value: Tensor) -> None:
        rows, columns = tiles.rows.index(query.device), tiles.columns.index(query.device)
        out, lse, self.replays[tiles] = self.backend.forward(
            query[rows], key[columns], value[columns], tiles, self.options
        )
        self.update(rows, out, lse)

    def update(self, rows: slice | Tensor, out: Tensor, lse: Tensor) -> None:
        """Join one tile's result with what these rows have so far."""
        kept, before, out = self.out[rows], self.lse[rows], at_least_fp32(out)
        if self.fused_update:
            self.out[rows], self.lse[rows] = self.backend.merge(kept, before, out, lse)
            return
        kept.lerp_(out, torch.sigmoid(lse - before)[..., None])
        self.lse[rows] = torch.logaddexp(before, lse)
        if not isinstance(rows, slice):
            self.out[rows] = kept

    def result(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The output [S, B, N, Dv], and the log-sum-exp [S, B, N]."""
        out, lse = self.out, self.lse
        del self.out, self.lse
        return out.to(dtype), lse

    def backward(
        self, tiles: Tiles, row: Sequence[Tensor], kv: Sequence[Tensor], sums: Sequence[Tensor]
    ) -> None:
        """row: the query, the `result`, and the output's gradient. Adds to `sums`: dQ, dK, dV."""
        rows, columns = tiles.rows.index(row[0].device), tiles.columns.index(row[0].device)
        query, *rest = (x[rows] for x in row)
        key, value = (x[columns] for x in kv)
        grads = self.backend.backward(
            query, key, value, *rest, tiles, self.options, self.replays[tiles]
        )
        for total, index, grad in zip(sums, (rows, columns, columns), grads, strict=True):
            if isinstance(index, slice):
                total[index].add_(grad)
            else:
                total.index_add_(0, index, grad.to(total.dtype))
