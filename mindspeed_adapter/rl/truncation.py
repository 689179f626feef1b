"""The tokens that top-p and top-k leave to sample from, in a vocabulary that TP splits."""

from argparse import Namespace
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

FIRST_GUESS = 256  # Tokens in a nucleus. Sorting the whole vocabulary is seldom needed.


def is_on(args: Namespace) -> bool:
    return args.rollout_top_p < 1 or args.rollout_top_k > 0


def floors(
    args: Namespace, logits: Tensor, counts: Tensor | None, group: Any
) -> tuple[Tensor, Tensor]:
    """logits: [rows, V / TP]. Returns each row's least logit that is kept, and how many are.

    With `counts`, that many are. The old weights' counts serve a rollout's later steps, so that a
    ratio does not jump when the nucleus gains a token.
    """

    def gather(x: Tensor) -> Tensor:
        return tensor_parallel.gather_from_tensor_model_parallel_region(x, group=group)

    def largest(count: int) -> Tensor:
        candidates = gather(logits.topk(min(count, logits.shape[1])).values)
        return candidates.topk(min(count, candidates.shape[1])).values

    if counts is None:
        size = logits.shape[1] * group.size()
        most = min(args.rollout_top_k, size) if args.rollout_top_k > 0 else size
        counts = torch.full_like(logits[:, 0], most, dtype=torch.int64)
        total, guess = gather(logits.logsumexp(1, keepdim=True)).logsumexp(1, True), FIRST_GUESS
        while args.rollout_top_p < 1:
            shares = (largest(min(guess, most)) - total).exp()
            counts = (shares.cumsum(1) - shares <= args.rollout_top_p).sum(1)
            if guess >= most or counts.max() < guess:
                break
            guess *= 16
    ranked = torch.nn.functional.pad(largest(int(counts.max()) + 1), (0, 1), value=-torch.inf)
    # Halfway to the first that is cut, so that a recomputed logit stays on its side.
    return ranked.gather(1, torch.stack((counts - 1, counts), 1)).mean(1), counts
