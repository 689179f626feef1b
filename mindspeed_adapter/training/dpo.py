"""Direct preference optimisation: a pair's loss, and the reference's pass before each step."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import mpu
from megatron.training import get_args, training
from torch import Tensor

from mindspeed_adapter.layers.objective import summed
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.training.reference import Reference

_scores: deque[Tensor] = deque()  # The reference's, for the micro-batches still to come.
_reference = Reference()


def pair_losses(args: Namespace, policy: Tensor, reference: Tensor, lengths: Tensor) -> tuple:
    """Each is [P, 2]: the chosen and rejected answers' log-probabilities, and their tokens.

    Returns the losses [P], and the margins [P], which are positive where the chosen one wins.
    """
    kind, beta, smoothing = args.dpo_loss_type, args.dpo_beta, args.dpo_label_smoothing
    gains = (policy - reference) / (lengths if kind in ("ipo", "simpo") else 1)
    margins = gains[:, 0] - gains[:, 1]
    if kind == "hinge":
        losses = F.relu(1 - beta * margins)
    elif kind == "ipo":
        losses = (margins - 1 / (2 * beta)).square()
    else:
        logits = beta * margins - args.simpo_gamma * (kind == "simpo")
        losses = (1 - smoothing) * F.softplus(-logits) + smoothing * F.softplus(logits)
    return losses - args.pref_ftx * policy[:, 0] / lengths[:, 0], margins


def loss(mean_over: Callable, batch: dict[str, Any], losses: Tensor) -> tuple:
    """losses: [2B, S / CP], of the tokens. `mean_over` is the launchers' masked loss."""
    args, lengths, group = get_args(), batch["answer_lengths"], mpu.get_context_parallel_group()
    terms = (losses.float() * batch["loss_mask"]).flatten()
    own = terms.new_zeros(lengths.numel()).index_add(0, batch["answers"].flatten(), -terms)
    # The loss is not linear, so it takes whole answers. Every context-parallel rank counts the
    # pair, and has the gradient of its own tokens.
    scores = (summed(own, group) + group.size() * (own - own.detach())).view_as(lengths)
    is_real = lengths.all(1).float()
    if _reference.is_active:
        _scores.append(scores)
        return own.new_zeros(()), is_real.sum().int(), {}
    reference = torch.zeros_like(scores) if args.dpo_loss_type == "simpo" else _scores.popleft()
    each, margins = pair_losses(args, scores, reference, lengths.clamp(min=1))
    total, count, report = mean_over(is_real, each)
    wins = torch.stack((((margins > 0) * is_real).sum(), report["lm loss"][1]))
    return total, count, report | {"reward accuracy": wins}


@contextmanager
def with_reference(args: Namespace) -> Iterator[None]:
    """Around Megatron's loop. Training and evaluation both run its schedule."""
    if getattr(args, "stage", None) != "dpo" or args.dpo_loss_type == "simpo":
        yield
        return
    choose = training.get_forward_backward_func
    with swapped(
        training,
        load_checkpoint=partial(_reference.load_beside, training.load_checkpoint),
        get_forward_backward_func=lambda **given: partial(_run_both, choose(**given)),
    ):
        yield


def _run_both(schedule: Callable, *, data_iterator: Any, model: list, **given: Any) -> Any:
    is_listed = isinstance(data_iterator, list)
    sources = data_iterator if is_listed else [data_iterator]
    samples = [[next(source) for _ in range(given["num_microbatches"])] for source in sources]

    def run(**changes: Any) -> Any:
        again = list(map(iter, samples))
        return schedule(
            data_iterator=again if is_listed else again[0], model=model, **given | changes
        )

    _scores.clear()
    with _reference.in_place_of(model), torch.no_grad():
        run(forward_only=True)
    return run()
