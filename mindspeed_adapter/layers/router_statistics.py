"""What a router counts, balances and drops: a micro-batch's real tokens, wherever they lie."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import router as upstream
from torch import Tensor

from mindspeed_adapter.layers.objective import summed
from mindspeed_adapter.ops.dispatch import at_least_fp32
from mindspeed_adapter.patching.swap import swapped

# Under a per-token loss, Megatron divides the real tokens' auxiliary losses by the count of trained
# tokens. Tuning sets this to the step's ratio of the two, so that they are means all the same.
trained_share: Tensor | float = 1.0


def route_real_tokens(routing: Callable, router: Any, padding: Tensor | None) -> Any:
    """`routing` is Megatron's. padding: [S, B] or None, True where a place holds no token."""
    group = router.tp_cp_group
    with ExitStack() as stack:
        if padding is not None:
            stack.enter_context(
                swapped(
                    router,
                    apply_z_loss=partial(_z_loss, router, ~padding),
                    _apply_aux_loss=partial(_balancing_losses, router, ~padding),
                    _apply_seq_aux_loss=lambda probs, *_, **__: probs,
                    _apply_expert_bias=partial(_count, router._apply_expert_bias, ~padding),
                )
            )
        if not router.config.sequence_parallel:  # Tensor-parallel ranks then hold the same tokens.
            group = router.cp_group
        if padding is not None or group.size() > 1:
            whole = _Whole(group, padding)
            stack.enter_context(
                swapped(upstream, sinkhorn=partial(whole.sinkhorn, upstream.sinkhorn))
            )
            if not router.config.moe_pad_expert_input_to_capacity:
                drop = partial(whole.drop, upstream.apply_router_token_dropping)
                stack.enter_context(swapped(upstream, apply_router_token_dropping=drop))
        return routing()


def _count(count: Callable, real: Tensor, routing_map: Tensor, **_: Any) -> None:
    count(routing_map & real.reshape(-1, 1))


def _z_loss(router: Any, real: Tensor, logits: Tensor, **_: Any) -> Tensor:
    """logits: [S * B, E]."""
    coefficient = router.config.moe_z_loss_coeff
    if not (coefficient and router.training and torch.is_grad_enabled()):
        return logits
    tokens = summed(real.sum().float(), router.tp_cp_group).clamp(min=1)
    loss = (at_least_fp32(logits).logsumexp(-1).square() * real.flatten()).sum() / tokens
    return _attach(router, logits, "z_loss", coefficient, loss, tokens)


def _balancing_losses(
    router: Any, real: Tensor, probs: Tensor, scores: Tensor, chosen: Tensor, **_: Any
) -> Tensor:
    """scores, chosen: [S * B, E], and zero for padding. Each loss is this rank's term of a sum."""
    scores = scores.unflatten(0, real.shape).sum(0)
    counts = summed(chosen.unflatten(0, real.shape).sum(0).float(), router.tp_cp_group)
    lengths = counts.sum(1) / router.topk
    tokens, scale = lengths.sum().clamp(min=1), scores.shape[1] / router.topk
    if coefficient := router.get_aux_loss_coeff("aux_loss"):
        loss = scale * (scores.sum(0) * counts.sum(0)).sum() / tokens.square()
        probs = _attach(router, probs, "load_balancing_loss", coefficient, loss, tokens)
    if coefficient := router.get_aux_loss_coeff("seq_aux_loss"):
        each = scale * (scores * counts).sum(1) / lengths.clamp(min=1).square()
        loss = (each * lengths).sum() / tokens if router.calculate_per_token_loss else each.mean()
        probs = _attach(router, probs, "seq_load_balancing_loss", coefficient, loss, tokens)
    return probs


def _attach(
    router: Any, x: Tensor, name: str, coefficient: float, loss: Tensor, tokens: Tensor
) -> Tensor:
    weight: Any = coefficient
    if router.calculate_per_token_loss:
        weight = coefficient * tokens * trained_share
    with swapped(router, calculate_per_token_loss=False):
        attach = router.attach_and_log_load_balancing_loss
        return attach(x, weight, loss * weight, name, router.tp_cp_group)


class _Whole:
    """Rules that compare tokens with each other see all of a micro-batch's, and no padding."""

    def __init__(self, group: Any, padding: Tensor | None) -> None:
        self.group, self.padding = group, padding

    def sinkhorn(self, sinkhorn: Callable, logits: Tensor) -> Tensor:
        return self._apply(sinkhorn, logits)

    def drop(self, drop: Callable, probs: Tensor, chosen: Tensor, **options: Any) -> tuple:
        kept = self._apply(
            lambda p, c: drop(p, c.bool(), **options)[1], probs.detach(), chosen.char()
        )
        return probs * kept, kept

    def _apply(self, function: Callable, *tables: Tensor) -> Tensor:
        """tables: [T, E]. Returns this rank's rows of the result, and zeros for padding."""
        every = [self._gathered(table) for table in tables]
        rows: Any = slice(None)
        if self.padding is not None:
            rows = self._gathered(self.padding.flatten().char()) == 0
        found = function(*(table[rows] for table in every))
        whole = found.new_zeros(every[0].shape)
        whole[rows] = found
        return whole.chunk(self.group.size())[self.group.rank()]

    def _gathered(self, x: Tensor) -> Tensor:
        whole = x.new_empty(self.group.size() * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(whole, x.contiguous(), group=self.group)
        return whole
