"""The experts' operators, each beside its plain formula."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.diagnostics.case import Case
from mindspeed_adapter.ops.grouped_matmul import GroupedMatmul, Groups
from mindspeed_adapter.ops.mxfp8 import Recipe
from mindspeed_adapter.ops.permute import permute, permute_scalars, unpermute
from mindspeed_adapter.ops.top_k import sigmoid_routing


def cases(length: int) -> Iterator[Case]:
    """Two samples of `length` tokens, on 8 experts of which 3 are idle."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2 * length, 256, generator=generator)
    weights = torch.randn(8, 384, 256, generator=generator) / 16
    active = torch.tensor([1, 2, 4, 5, 6])
    experts = active[torch.rand(len(x), 5, generator=generator).topk(3).indices]

    sizes = {"sizes": experts[:, 0].bincount(minlength=8).tolist()}
    yield Case("grouped_matmul", product, plain_product, [x, weights], sizes)
    operands = {"x": x, "grad": torch.randn(len(x), 384, generator=generator), "weights": weights}
    yield Case("grouped_matmul, accumulated", _accumulated, _plain_sum, [], operands | sizes)

    inputs = [x, torch.rand(experts.shape, generator=generator)]
    for name, limit in (("permute and unpermute", 8), ("permute and unpermute, dropping", 5)):
        kept = experts[experts < limit].sort().values
        fused, plain = partial(_there_and_back, kept=kept), partial(_weighted, limit=limit)
        yield Case(name, fused, plain, inputs, {"experts": experts})

    if platforms.current().name == "npu":  # Elsewhere Megatron chooses.
        # Distinct, and far enough apart that no rounding reorders them.
        logits = torch.rand(len(x), 32, generator=generator).argsort() / 8 - 2
        bias = {"bias": torch.arange(32) / 512}
        yield Case("top-k routing", _routed, _plain_routing, [logits], bias, (torch.float32,))


def _routed(logits: Tensor, bias: Tensor) -> Tensor:
    weights, chosen = sigmoid_routing(logits, 4, 4, 2, bias, 2.5)
    return torch.zeros_like(logits).scatter(1, chosen, weights)


def _plain_routing(logits: Tensor, bias: Tensor) -> Tensor:
    """The best 4 in the best 2 of 4 groups, each of which counts as its best 2."""
    grouped = (logits.sigmoid() + bias).unflatten(1, (4, -1))
    worth = grouped.topk(2).values.sum(2, keepdim=True)
    ranked = grouped.where(worth >= worth.topk(2, 1).values[:, 1:], -torch.inf).flatten(1)
    weights = logits.sigmoid() * (ranked >= ranked.topk(4).values[:, 3:])
    return 2.5 * weights / weights.sum(1, keepdim=True)


def plain_product(x: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    return torch.cat([rows @ w.t() for rows, w in zip(x.split(sizes), weights, strict=True)])


def product(x: Tensor, weights: Iterable, sizes: list[int], recipe: Recipe | None = None) -> Tensor:
    groups = Groups(sizes, torch.tensor(sizes, device=x.device))
    return GroupedMatmul(tuple(weights), groups, recipe)(x)


def _plain_sum(x: Tensor, grad: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    pairs = zip(grad.split(sizes), x.split(sizes), strict=True)
    return weights + torch.stack([left.t() @ right for left, right in pairs])


def _accumulated(x: Tensor, grad: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    """The main gradients, which start as a copy of the weights."""
    totals = weights.to(torch.float32, copy=True)
    leaves = [weight.detach().requires_grad_() for weight in weights]
    for leaf, total in zip(leaves, totals, strict=True):
        vars(leaf).update(main_grad=total, accumulation_kernel="auto")
    product(x, leaves, sizes).backward(grad)
    return totals


def _weighted(x: Tensor, probs: Tensor, experts: Tensor, limit: int) -> Tensor:
    """Expert e multiplies by e + 1. Those from `limit` on are dropped."""
    return x * (probs * (experts + 1) * (experts < limit)).sum(1, keepdim=True)


def _there_and_back(x: Tensor, probs: Tensor, experts: Tensor, kept: Tensor) -> Tensor:
    rows, places = permute(x, experts, len(kept))
    factors = permute_scalars(probs, places, len(kept)) * (kept + 1).to(x.device)
    return unpermute(rows * factors[:, None], places)
