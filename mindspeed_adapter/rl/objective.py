"""The policy-gradient loss of one response, and the advantages of a group."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Of d, the reference's log-probability less the policy's.
KL: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda d: -d,
    "k2": lambda d: d * d / 2,
    "k3": lambda d: d.expm1() - d,
    # The estimate is clamped from d = 2.7 on. The first clamp keeps its zero gradient from NaN.
    "low_var_kl": lambda d: KL["k3"](d.clamp(max=20)).clamp(-10, 10),
}
METRICS = ("loss", "policy_loss", "clipped", "entropy", "kl", "engine_gap")


@dataclass
class Sample:
    """A prompt and a response. The log-probabilities are those of the response's R tokens."""

    tokens: list[int]
    prompt_length: int
    engine: list[float]
    advantage: float = 0.0


def advantages(rewards: list[float], group_size: int) -> list[float]:
    """Each reward against those of the same prompt, which lie next to it."""
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, group_size)
    spread = groups.std(1, keepdim=True) + 1e-6 if group_size > 1 else 1.0
    return ((groups - groups.mean(1, keepdim=True)) / spread).flatten().tolist()


def response_loss(
    args: Namespace, sample: Sample, now: Tensor, entropy: Tensor, old: Tensor, ref: Tensor | None
) -> Tensor:
    """now, entropy, old, ref: [R]. Returns the response's mean of each of METRICS."""

    def mean(x: Tensor) -> Tensor:
        return x.sum() / max(len(now), 1)

    change = now - old
    if args.advantage_estimator == "gspo":
        change = mean(change).expand_as(now)
    # A clipped ratio has no gradient, and must not overflow into a NaN one.
    ratio = change.clamp(max=80).exp()
    free = -sample.advantage * ratio
    bound = -sample.advantage * ratio.clamp(1 - args.eps_clip, 1 + args.eps_clip_high)
    policy = torch.maximum(free, bound)
    gap = old - old.new_tensor(sample.engine)
    if args.use_tis:
        policy = policy * gap.exp().clamp(args.tis_clip_low, args.tis_clip)
    kl = torch.zeros_like(now) if ref is None else KL[args.kl_loss_type](ref - now)
    loss = policy - args.entropy_coef * entropy
    if args.kl_loss_coef:
        loss = loss + args.kl_loss_coef * kl
    columns = (loss, policy, (bound > free).float(), entropy, kl, gap.abs())
    return torch.stack([mean(column) for column in columns])
