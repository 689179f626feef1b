"""From scored samples to advantages, and the policy-gradient loss of one response."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl.sample import Sample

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
class Trajectory:
    """What the trainer needs of a sample. R of its response's tokens are trained on."""

    tokens: list[int]
    prompt_length: int
    engine: list[float] | None  # [R]: the engine's log-probabilities.
    advantage: float = 0.0
    mask: list[int] | None = None  # Over the response. None trains on it all.
    experts: Any = None  # [tokens - 1 or fewer, layers, top k]: the engine's choices.
    support: Tensor | None = None  # [R]: how many tokens top-p and top-k left to sample from.
    weight: float = 1.0  # In its step's mean.

    @property
    def places(self) -> list[int]:
        """Where each trained token is predicted: one token earlier."""
        every = range(self.prompt_length - 1, len(self.tokens) - 1)
        return list(every if self.mask is None else compress(every, self.mask))


def trajectories(args: Namespace, groups: list[list[Sample]]) -> list[Trajectory]:
    samples = [sample for group in groups for sample in group]
    edges = advantages([float(x.get_reward_value(args)) for x in samples], len(groups[0]))
    try:
        return [_trajectory(args, *pair) for pair in zip(samples, edges, strict=True)]
    except ValueError as error:
        raise AdapterError(
            f"{args.custom_generate_function_path or 'The engine'} gave {error}."
        ) from error


def _trajectory(args: Namespace, sample: Sample, advantage: float) -> Trajectory:
    tokens, length, scores = sample.tokens, sample.response_length, sample.rollout_log_probs
    if not 0 <= length < len(tokens):
        raise ValueError(
            f"{len(tokens)} tokens. They must be the prompt's, then the response's {length}"
        )
    if not 0 <= min(tokens) <= max(tokens) < args.engine_vocab_size:
        raise ValueError(f"a token id that is not among the model's {args.engine_vocab_size}")
    for name in ("loss_mask", "rollout_log_probs"):
        if (given := getattr(sample, name)) is not None and len(given) != length:
            raise ValueError(f"a {name} of {len(given)} for a response_length of {length}")
    mask = [1] * length if sample.loss_mask is None else list(sample.loss_mask)
    if not set(mask) <= {0, 1}:
        raise ValueError("a loss_mask with other values than 0 and 1")
    mask = [0] * length if sample.remove_sample else mask
    if scores is None and args.use_tis and any(mask):
        raise ValueError("no rollout_log_probs, which --use-tis needs")
    engine = None if scores is None and any(mask) else list(compress(scores or (), mask))
    experts = sample.rollout_routed_experts if args.use_rollout_routing_replay else None
    found = Trajectory(list(tokens), len(tokens) - length, engine, advantage, mask, experts)
    routed = 0 if experts is None else len(experts)
    if args.use_rollout_routing_replay and routed <= max(found.places, default=-1):
        raise ValueError(
            "tokens that do not start with those of its last request and reply, so their routing "
            "is not known. Send `input_ids`, or remove --use-rollout-routing-replay"
        )
    return found


def advantages(rewards: list[float], group_size: int) -> list[float]:
    """Each reward against those of the same prompt, which lie next to it."""
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, group_size)
    spread = groups.std(1, keepdim=True) + 1e-6 if group_size > 1 else 1.0
    groups = groups - groups[:, :1]  # The mean of equal rewards is then exactly theirs.
    return ((groups - groups.mean(1, keepdim=True)) / spread).flatten().tolist()


def response_loss(
    args: Namespace,
    sample: Trajectory,
    now: Tensor,
    entropy: Tensor,
    old: Tensor,
    ref: Tensor | None,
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
    gap = old - (old if sample.engine is None else old.new_tensor(sample.engine))
    if args.use_tis:
        policy = policy * gap.exp().clamp(args.tis_clip_low, args.tis_clip)
    kl = torch.zeros_like(now) if ref is None else KL[args.kl_loss_type](ref - now)
    loss = policy - args.entropy_coef * entropy
    if args.kl_loss_coef:
        loss = loss + args.kl_loss_coef * kl
    columns = (loss, policy, (bound > free).float(), entropy, kl, gap.abs())
    return torch.stack([mean(column) for column in columns])
