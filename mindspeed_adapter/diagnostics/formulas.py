"""Each operator as its plain formula: slow, obvious, and differentiated by autograd."""

import torch
from torch import Tensor


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.split(x.shape[-1] // 2, dim=-1)
    return gate * torch.sigmoid(gate) * up


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2)
    else:
        first, second = x.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
    return torch.cat((x * cos + turned * sin, rest), dim=-1)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = soft_cap(scale * torch.einsum("qbnd,kbnd->bnqk", query, key), softcap)
    queries, keys = scores.shape[2:]
    age = (torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)).to(scores.device)
    hidden = ((age < 0) & causal) | (age > (keys if window is None else window))
    if mask is not None:
        hidden = hidden | mask
    lowest = torch.finfo(scores.dtype).min
    weights = scores.masked_fill(hidden, lowest).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("bnqk,kbnd->qbnd", weights, value)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.logsumexp(-1) - logits.gather(-1, labels[..., None])[..., 0]


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, chunk: int, softcap: float | None = None
) -> Tensor:
    return cross_entropy(soft_cap(hidden @ weight.T, softcap), labels)


def adamw_(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    for param, grad, mean, square in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        mean.copy_(betas[0] * mean + (1 - betas[0]) * grad)
        square.copy_(betas[1] * square + (1 - betas[1]) * grad * grad)
        change = mean / (1 - betas[0] ** step) / ((square / (1 - betas[1] ** step)).sqrt() + eps)
        param.sub_(lr * (change + weight_decay * param))


def geglu(x: Tensor, approximate: str) -> Tensor:
    gate, up = x.chunk(2, -1)
    if approximate == "tanh":
        return gate * up * (1 + torch.tanh(0.7978845608 * (gate + 0.044715 * gate**3))) / 2
    return gate * up * (1 + torch.erf(gate * 0.5**0.5)) / 2
