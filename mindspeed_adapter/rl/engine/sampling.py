"""Batched generation with a key-value cache, on a transformers model."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache


@dataclass
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    stops: set[int]
    draws: random.Random  # Its own, so that a seeded response does not depend on its batch.
    has_ended: Callable[[list[int]], bool] = lambda tokens: False  # By its text.
    experts: list[Tensor] | None = None  # Each pass's [tokens, layers, top k], if they are wanted.
    tokens: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    finish: str | None = None  # "stop", "length" or "abort", which another thread may set.


@torch.no_grad()
def generate(model: Any, requests: list[Request]) -> None:
    """Fill in the requests. Each leaves the batch when it ends."""
    width = max(len(request.prompt) for request in requests)
    rows = [[-1] * (width - len(request.prompt)) + request.prompt for request in requests]
    tokens = torch.tensor(rows, device=model.device)
    mask = (tokens >= 0).long()
    tokens, positions = tokens.clamp(min=0), (mask.cumsum(1) - 1).clamp(min=0)
    cache = DynamicCache(config=model.config)
    # transformers has renamed it, and would ignore the other name.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options = {name: cache, "use_cache": True, "logits_to_keep": 1}
    while True:
        with _recording(model, requests, mask[:, -tokens.shape[1] :]):
            output = model(tokens, attention_mask=mask, position_ids=positions, **options)
        chosen, scores = _sample(output.logits[:, -1].float(), requests)
        for request, token, score in zip(requests, chosen.tolist(), scores.tolist(), strict=True):
            request.tokens.append(token)
            request.log_probabilities.append(score)
            if token in request.stops or request.has_ended(request.tokens):
                request.finish = request.finish or "stop"
            elif len(request.tokens) >= request.max_new_tokens:
                request.finish = request.finish or "length"
        going = [row for row, request in enumerate(requests) if not request.finish]
        if not going:
            return
        if len(going) < len(requests):
            cache.batch_select_indices(torch.tensor(going, device=model.device))
        requests = [requests[row] for row in going]
        tokens, positions = chosen[going, None], positions[going, -1:] + 1
        mask = torch.nn.functional.pad(mask[going], (0, 1), value=1)


@contextmanager
def _recording(model: Any, requests: list[Request], is_real: Tensor) -> Iterator[None]:
    """The experts of one pass. is_real: [B, S]. As in SGLang, a dense layer has zeros."""
    chosen: dict[int, Tensor] = {}
    is_wanted = any(request.experts is not None for request in requests)
    with ExitStack() as hooks:
        for at, layer in enumerate(model.model.layers if is_wanted else ()):
            if (experts := getattr(layer.mlp, "experts", None)) is not None:
                keep = experts.register_forward_pre_hook(
                    lambda _, x, at=at: chosen.update({at: x[1]})
                )
                hooks.enter_context(keep)
        yield
    if chosen:
        zeros = torch.zeros_like(next(iter(chosen.values())))
        layers = [chosen.get(at, zeros) for at in range(len(model.model.layers))]
        rows = torch.stack(layers, 1).unflatten(0, is_real.shape).int().cpu()
        for request, row, real in zip(requests, rows, is_real.bool().cpu(), strict=True):
            if request.experts is not None:
                request.experts.append(row[real])


def _sample(logits: Tensor, requests: list[Request]) -> tuple[Tensor, Tensor]:
    """logits: [B, V]. As in SGLang, a log-probability has the temperature but no truncation."""
    size = logits.shape[1]
    settings = [
        (r.temperature or 1, r.top_p, 1 if not r.temperature else r.top_k if r.top_k > 0 else size)
        for r in requests
    ]
    temperature, top_p, top_k = logits.new_tensor(settings).T[..., None]
    scores = (logits / temperature).log_softmax(1)
    weights = scores.exp()
    if any(p < 1 or k < size for _, p, k in settings):
        ranked, order = weights.sort(1, descending=True)
        is_cut = (ranked.cumsum(1) - ranked > top_p) & (top_p < 1)
        is_cut |= torch.arange(size, device=logits.device) >= top_k
        weights = weights.scatter(1, order, ranked.masked_fill(is_cut, 0))
    sums = weights.cumsum(1)
    draws = logits.new_tensor([[1 - request.draws.random()] for request in requests])
    chosen = torch.searchsorted(sums, draws * sums[:, -1:])
    return chosen[:, 0], scores.gather(1, chosen)[:, 0]
