"""Fallback attention for any mask, window and dropout, one block of queries at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import add_batched_product, at_least_fp32

BLOCK = 64
Blocks = Iterator[tuple[slice, slice, Tensor, Tensor | None]]


def draw_seed(device: torch.device, dropout: float) -> int:
    """From the device's generator, which Megatron forks per rank and rewinds to recompute."""
    return int(torch.randint(2**62, (), device=device)) if dropout else 0


@dataclass(frozen=True)
class Plan:
    scale: float
    causal: bool
    window: int | None
    mask: Tensor | None
    dropout: float
    seed: int
    softcap: float | None

    def scores(self, q: Tensor, k: Tensor) -> Blocks:
        """For each block of b queries: its rows, the s keys in its reach, their scores, and
        dropout's multiplier.

        q: [B, G, Sq, R, D], R query heads to a group. k: [B, G, Sk, D]. Yields [B, G, b * R, s].
        """
        queries, repeat, keys = q.shape[2], q.shape[3], k.shape[2]
        generator = torch.Generator(q.device).manual_seed(self.seed) if self.dropout else None
        for start in range(0, queries, BLOCK):
            rows = slice(start, min(start + BLOCK, queries))
            own = start + keys - queries  # The key that the block's first query is aligned with.
            end = min(keys, own + rows.stop - start) if self.causal else keys
            columns = slice(0 if self.window is None else max(0, own - self.window), end)
            if end <= columns.start:
                continue
            scores = self._scores(q[:, :, rows], k[:, :, columns])
            self._hide(scores.unflatten(2, (-1, repeat)), rows, columns, own)
            keep = None
            if generator is not None:
                keep = torch.empty_like(scores).uniform_(generator=generator).ge_(self.dropout)
                keep.div_(1 - self.dropout or 1)
            yield rows, columns, scores, keep

    def blocks(self, q: Tensor, k: Tensor) -> Blocks:
        """The same, with probabilities in place of scores."""
        for rows, columns, scores, keep in self.scores(q, k):
            probabilities = scores.softmax(-1)
            # Only then can a whole row be hidden.
            if self.mask is not None or rows.start + k.shape[2] < q.shape[2]:
                probabilities.masked_fill_(scores.amax(-1, keepdim=True) == -torch.inf, 0)
            yield rows, columns, probabilities, keep

    def gradients(
        self, blocks: Blocks, q: Tensor, k: Tensor, v: Tensor, g: Tensor, dots: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """dq, dk and dv, from the probabilities and the output's gradient `g`.

        dots: each row of the output times its gradient. Needed if there are keys besides `k`.
        """
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for rows, columns, probabilities, keep in blocks:
            grad_rows = g[:, :, rows].flatten(2, 3)
            weights = probabilities if keep is None else keep.mul_(probabilities)
            add_batched_product(dv[:, :, columns, 0], weights.mT, grad_rows)
            ds = (grad_rows @ v[:, :, columns, 0].mT).mul_(weights)
            dot = ds.sum(-1, keepdim=True) if dots is None else dots[:, :, rows].flatten(2, 3)
            ds.addcmul_(probabilities, dot, value=-1)
            if self.softcap:
                capped = self._scores(q[:, :, rows], k[:, :, columns, 0]).div_(self.softcap)
                ds.mul_(1 - capped.square_())
            dq[:, :, rows] = (ds @ k[:, :, columns, 0]).unflatten(2, (-1, q.shape[3]))
            add_batched_product(dk[:, :, columns, 0], ds.mT, q[:, :, rows].flatten(2, 3))
        return dq.mul_(self.scale), dk.mul_(self.scale), dv

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = (q.flatten(2, 3) * self.scale) @ k.mT
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def _hide(self, scores: Tensor, rows: slice, columns: slice, own: int) -> None:
        """scores: [B, G, b, R, s], changed in place."""
        if self.causal or self.window is not None:
            # Without a window, only keys from the block's own onwards can be hidden.
            first = columns.start if self.window is not None else max(own, 0)
            positions = torch.arange(own, own + scores.shape[2], device=scores.device)
            age = positions[:, None, None] - torch.arange(first, columns.stop, device=scores.device)
            hidden = (
                age < 0 if self.window is None else (age > self.window) | (age < 0) & self.causal
            )
            scores[..., first - columns.start :].masked_fill_(hidden, -torch.inf)
        if self.mask is not None:
            mask = self.mask[:, :, rows if self.mask.shape[2] > 1 else slice(None), columns]
            groups = scores.shape[1] if mask.shape[1] > 1 else 1
            scores.masked_fill_(mask.unflatten(1, (groups, -1)).transpose(2, 3), -torch.inf)


def by_group(x: Tensor, groups: int) -> Tensor:
    """[S, B, N, D] to [B, G, S, N / G, D], in fp32."""
    return at_least_fp32(x).unflatten(2, (groups, -1)).permute(1, 2, 0, 3, 4).contiguous()


def by_position(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `by_group`."""
    return x.permute(2, 0, 1, 3, 4).to(like.dtype).contiguous().flatten(2, 3)


class Blockwise(torch.autograd.Function):
    """See `attention`. Backward computes each block's probabilities and dropout again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan = plan
        q, k, v = (by_group(x, key.shape[2]) for x in (query, key, value))
        out = q.new_zeros(*q.shape[:-1], v.shape[-1])
        for rows, columns, probabilities, keep in plan.blocks(q, k[:, :, :, 0]):
            weights = probabilities if keep is None else keep.mul_(probabilities)
            out[:, :, rows] = (weights @ v[:, :, columns, 0]).unflatten(2, (-1, q.shape[3]))
        return by_position(out, query)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value = ctx.saved_tensors
        q, k, v, g = (by_group(x, key.shape[2]) for x in (query, key, value, grad))
        dq, dk, dv = ctx.plan.gradients(ctx.plan.blocks(q, k[:, :, :, 0]), q, k, v, g)
        return by_position(dq, query), by_position(dk, key), by_position(dv, value), None
