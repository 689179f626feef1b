"""The delta rule, sparse attention and the indexer, each beside its plain formula."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.diagnostics.case import Case
from mindspeed_adapter.ops.delta_rule import delta_rule
from mindspeed_adapter.ops.dispatch import HALF
from mindspeed_adapter.ops.indexer import Span, choose_keys, indexer_loss
from mindspeed_adapter.ops.sparse_attention import LATENT, ROTARY, sparse_attention

TOP_K = 11


def cases(length: int) -> Iterator[Case]:
    """Two samples. The NPU's sparse kernels take half precision only."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    gates = (-F.softplus(random(length, 2, 4) - 2), random(length, 2, 4).sigmoid())
    inputs = [*random(2, length, 2, 2, 32), random(length, 2, 4, 16), *gates]
    starts = {"starts": torch.arange(length) % (length // 2 + 1) == 0}
    yield Case("delta_rule", partial(delta_rule, chunk=64), recurrence, inputs, starts)

    # Whole numbers, so that every dtype ranks the keys alike. The weights break the ties.
    q, k = random(length, 2, 8, 128).mul(2).round(), random(length, 2, 128).mul(2).round()
    w = random(length, 2, 8) / 256
    choices = (partial(_best_scores, choose) for choose in (_choice, _plain_choice))
    yield Case("indexer", next(choices), next(choices), [q, k, w], {}, HALF, is_timed=False)
    chosen = {"indices": _plain_choice(q, k, w)}
    attention = random(length, 2, TOP_K).exp() * (chosen["indices"] >= 0)
    yield Case("indexer_loss", _loss, _plain_loss, [q, k, w], chosen | {"attention": attention})
    inputs = [random(length, 2, 4, LATENT + ROTARY), random(length, 2, LATENT + ROTARY)]
    settings = {"scale": 0.04, "width": LATENT}
    yield Case("sparse_attention", sparse_attention, plain_sparse, inputs, chosen | settings, HALF)


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, starts: Tensor | None = None
) -> Tensor:
    """`delta_rule`, one token at a time."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q / q.shape[3] ** 0.5, k))
    state, outputs = v.new_zeros(*k.shape[1:], v.shape[3]), []
    kept = g.exp() if starts is None else g.exp() * ~starts[:, None, None]
    for query, key, value, decay, strength in zip(q, k, v, kept, beta, strict=True):
        state = decay[..., None, None] * state
        change = strength[..., None] * (value - (key[..., None] * state).sum(-2))
        state = state + key[..., None] * change[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs)


def plain_sparse(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, width: int, sinks: Tensor | None = None
) -> Tensor:
    is_chosen = (indices[..., None] == torch.arange(len(kv), device=q.device)).any(2)
    scores = torch.einsum("sbnd,tbd->sbnt", q, kv) * scale
    scores = scores.masked_fill(~is_chosen[:, :, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None].expand(*scores.shape[:3], 1)), -1)
    return torch.einsum("sbnt,tbd->sbnd", scores.softmax(-1)[..., : len(kv)], kv[..., :width])


def _scores(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
    q, k, w = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, w))
    return torch.einsum("sbh,sbht->sbt", w, torch.einsum("sbhd,tbd->sbht", q, k).relu())


def _choice(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
    return choose_keys(q, k, w.float(), [Span(range(len(q)), 0, 0)], TOP_K)


def _plain_choice(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
    future = torch.ones(len(q), len(k), dtype=torch.bool).triu(1)[:, None]
    values, best = _scores(q, k, w).masked_fill(future, -torch.inf).topk(TOP_K)
    return best.masked_fill(values.isinf(), -1).int()


@torch.no_grad()
def _best_scores(choose: Callable, q: Tensor, k: Tensor, w: Tensor) -> Tensor:
    """Of the chosen keys, in order, so that a near tie is a small error."""
    chosen = choose(q, k, w).long()
    return (_scores(q, k, w).gather(2, chosen.clamp(min=0)) * (chosen >= 0)).sort().values


def _loss(q: Tensor, k: Tensor, w: Tensor, indices: Tensor, attention: Tensor) -> Tensor:
    return indexer_loss(q, k, w.float(), indices, attention.float())


def _plain_loss(q: Tensor, k: Tensor, w: Tensor, indices: Tensor, attention: Tensor) -> Tensor:
    scores = _scores(q, k, w).gather(2, indices.long().clamp(min=0))
    logs = scores.masked_fill(indices < 0, -torch.inf).log_softmax(-1).masked_fill(indices < 0, 0)
    wanted = attention.to(logs) / attention.to(logs).sum(-1, keepdim=True)
    return (wanted * (wanted.masked_fill(indices < 0, 1).log() - logs)).sum(-1)
