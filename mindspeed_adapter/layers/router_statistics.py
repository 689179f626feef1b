"""What a router counts, balances and drops: a micro-batch's real tokens, wherever they lie."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.moe import router as upstream
from torch import Tensor

from mindspeed_adapter.layers.objective import summed
from mindspeed_adapter.ops.dispatch import at_least_fp32
from mindspeed_adapter.patching.swap import swapped

# Under a per-token loss, Megatron divides the real tokens' auxiliary losses by the count of trained
# tokens. Tuning sets this to the step's ratio of the two, so that they are means all the same.
trained_share: Tensor | float = 1.0
# DeepSeek-V2's, by their names in the log.
GROUP_LOSSES = {
    "device_balancing_loss": "moe_device_level_aux_loss_coeff",
    "comm_balancing_loss": "moe_comm_aux_loss_coeff",
}


def route_real_tokens(
    routing: Callable, router: Any, logits: Tensor, padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`routing` is Megatron's. logits: [S, B, E]. padding: [S, B], True where there is no token."""
    group, config = router.tp_cp_group, router.config
    # DeepSeek-V2's losses count the experts that were chosen, and Megatron's the best of all.
    counts_choice = config.moe_router_group_score_topk == 1 or _coefficients(config)
    drop, undropped = upstream.apply_router_token_dropping, []

    def note_and_drop(probs: Tensor, chosen: Tensor, **options: Any) -> tuple:
        """A loss that counted only what a capacity keeps would not see an expert's overload."""
        undropped.append(chosen)
        return drop(probs, chosen, **options)

    with ExitStack() as stack:
        stack.enter_context(swapped(upstream, apply_router_token_dropping=note_and_drop))
        if padding is not None:
            stack.enter_context(
                swapped(
                    router,
                    apply_z_loss=partial(_z_loss, router, ~padding),
                    _apply_aux_loss=partial(_balancing_losses, router, ~padding),
                    _apply_seq_aux_loss=_unchanged,
                    _apply_expert_bias=partial(_count, router._apply_expert_bias, ~padding),
                )
            )
        if counts_choice:
            off = dict.fromkeys(("_apply_aux_loss", "_apply_seq_aux_loss"), _unchanged)
            stack.enter_context(swapped(router, **off))
        if not config.sequence_parallel:  # Tensor-parallel ranks then hold the same tokens.
            group = router.cp_group
        if padding is not None or group.size() > 1:
            whole = _Whole(group, padding)
            stack.enter_context(swapped(upstream, sinkhorn=partial(whole.apply, upstream.sinkhorn)))
            if not config.moe_pad_expert_input_to_capacity:
                drop = partial(whole.drop, drop)
        probs, chosen = routing()
    if counts_choice and router.training and torch.is_grad_enabled():
        real = chosen.new_ones(logits.shape[:2]) if padding is None else ~padding
        scores = upstream.compute_routing_scores_for_aux_loss(
            logits.flatten(0, 1), router.topk, router.score_function, padding_mask=~real.flatten()
        )[1]
        counted = (undropped[0] if undropped else chosen) & real.reshape(-1, 1)
        probs = _balancing_losses(router, real, probs, scores, counted)
    return probs, chosen


def _coefficients(config: Any) -> dict[str, float]:
    return {name: x for name, field in GROUP_LOSSES.items() if (x := getattr(config, field))}


def _unchanged(probs: Tensor, *_: Any, **__: Any) -> Tensor:
    return probs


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
    config, experts = router.config, scores.shape[1]
    of_groups = _coefficients(config)
    groups = config.moe_router_num_groups if of_groups else 1
    by_group = (groups, experts // groups)
    table = torch.cat((chosen, chosen.unflatten(1, by_group).any(2), real.reshape(-1, 1)), 1)
    table = summed(table.unflatten(0, real.shape).sum(0).float(), router.tp_cp_group)
    counts, visits, lengths = table[:, :experts], table[:, experts:-1], table[:, -1]
    scores, tokens = scores.unflatten(0, real.shape).sum(0), lengths.sum().clamp(min=1)

    def balance(scores: Tensor, counts: Tensor, picks: int, by_sample: bool) -> Tensor:
        """scores, counts: [B, N], summed over tokens that each pick `picks` of the N."""
        scale = scores.shape[1] / picks
        if not by_sample:
            return scale * (scores.sum(0) * counts.sum(0)).sum() / tokens.square()
        each = scale * (scores * counts).sum(1) / lengths.clamp(min=1).square()
        return (each * lengths).sum() / tokens if router.calculate_per_token_loss else each.mean()

    for kind, name in {"aux_loss": "load", "seq_aux_loss": "seq_load"}.items():
        if coefficient := router.get_aux_loss_coeff(kind):
            loss = balance(scores, counts, router.topk, kind == "seq_aux_loss")
            probs = _attach(router, probs, f"{name}_balancing_loss", coefficient, loss, tokens)
    for name, coefficient in of_groups.items():
        loads = (visits, config.moe_router_group_topk)
        if name == "device_balancing_loss":
            loads = (counts.unflatten(1, by_group).sum(2), router.topk)
        by_sample = "seq_aux_loss" in router.routing_type
        loss = balance(scores.unflatten(1, by_group).sum(2), *loads, by_sample)
        probs = _attach(router, probs, name, coefficient, loss, tokens)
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

    def drop(self, drop: Callable, probs: Tensor, chosen: Tensor, **options: Any) -> tuple:
        kept = self.apply(
            lambda p, c: drop(p, c.bool(), **options)[1], probs.detach(), chosen.char()
        )
        return probs * kept, kept

    def apply(self, function: Callable, *tables: Tensor) -> Tensor:
        """tables: [T, E]. Returns this rank's rows of the result, and zeros for padding."""
        gather = partial(gather_from_sequence_parallel_region, group=self.group)
        every = [gather(table) for table in tables]
        rows: Any = slice(None)
        if self.padding is not None:
            rows = gather(self.padding.flatten().char()) == 0
        found = function(*(table[rows] for table in every))
        whole = found.new_zeros(every[0].shape)
        whole[rows] = found
        return whole.chunk(self.group.size())[self.group.rank()]
