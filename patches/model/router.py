"""Which layers have experts, and how tokens are routed to them."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mindspeed_adapter.features import Feature, add_choices
from mindspeed_adapter.messages import dest_of, flag_of, log_rank_0, script_flag
from mindspeed_adapter.models import spellings
from mindspeed_adapter.models.spellings import balancing
from mindspeed_adapter.patching.swap import swapped

feature = Feature("router")

feature.flag(
    "--first-k-dense-replace",
    "The first k layers are dense. The rest follow `--moe-layer-freq`, which becomes a list.",
    status="alias",
    type=int,
)
feature.flag(
    "--n-shared-experts",
    "`--moe-shared-expert-intermediate-size` of this many times `--moe-ffn-hidden-size`.",
    status="alias",
    type=int,
)
feature.toggle(
    "--seq-aux",
    "`--moe-router-load-balancing-type seq_aux_loss`, in place of `none` or `aux_loss`.",
    status="alias",
)
feature.toggle(
    "--fix-router",
    "For benchmarks: deal the tokens to the experts in turn, with the real top-k weights.",
    config="model",
)
# The flags above need experts.
NEED_EXPERTS = list(feature.flags)
feature.toggle(
    "--norm-topk-prob",
    "Divide the chosen experts' weights by their sum, before the scaling factor. Megatron does so "
    "anyway, except with `--moe-router-pre-softmax` or top-1.",
    config="model",
)
feature.flag(
    "--router-gating-in-fp32",
    "`--moe-router-dtype fp32`.",
    status="alias",
    dest="moe_router_dtype",
    action="store_const",
    const="fp32",
)
feature.toggle(
    "--topk-softmax-in-fp32",
    "What Megatron's router always does: it computes scores, and chooses among them, in fp32.",
    status="alias",
)

BALANCING = "--moe-router-load-balancing-type"
GROUPS, GROUP_TOPK = "--moe-router-num-groups", "--moe-router-group-topk"
feature.flag(
    BALANCING,
    "MindSpeed's types all take the softmax before the top k. `softmax_topk` has no groups or "
    "loss. `pai_megatron_aux_loss` is `aux_loss` with no groups or scaling. `group_limited_greedy` "
    "is `aux_loss` with `--moe-router-group-score-topk 1`.",
)
feature.flag(
    "--moe-router-group-score-topk",
    f"A group's score is the sum of this many of its best experts', by default `--moe-router-topk` "
    f"over `{GROUP_TOPK}`. Given 1, as in DeepSeek-V2, losses count the experts actually chosen.",
    config="model",
    type=int,
)
LOSSES = {
    "--moe-device-level-aux-loss-coeff": "the groups' shares of the chosen experts",
    "--moe-comm-aux-loss-coeff": "the tokens that each group receives",
}
for _name, _what in LOSSES.items():
    _note = f"DeepSeek-V2's loss that evens out {_what}. Under `--seq-aux`, in each sample."
    feature.flag(_name, _note, config="model", type=float, default=0.0)


@feature.wrap("megatron.training.arguments:_add_moe_args", "MindSpeed has more balancing types.")
def parse_mindspeed_types(original: Callable, parser: ArgumentParser) -> ArgumentParser:
    return add_choices(original(parser=parser), BALANCING, *spellings.ROUTERS)


@feature.translate
def translate_experts(args: Namespace) -> None:
    # MindSpeed-LLM's own scripts have all of these idle flags, so they are no errors.
    kind = balancing(args)[0]
    idle = spellings.translate_routing(args)
    idle += ["moe_aux_loss_coeff"] * (kind == "softmax_topk" and bool(args.moe_aux_loss_coeff))
    if idle and args.num_experts:
        log_rank_0(f"as in MindSpeed, {kind} does not read {', '.join(map(flag_of, idle))}.")
    if args.norm_topk_prob and not args.num_experts:
        log_rank_0("--norm-topk-prob has nothing to normalise without --num-experts.")
    if args.seq_aux and args.num_experts and not args.moe_aux_loss_coeff:
        log_rank_0("--seq-aux adds no loss without --moe-aux-loss-coeff.")
    if not args.num_experts:
        return
    spellings.translate_experts(args)
    if args.seq_aux and balancing(args) in (["none"], ["aux_loss"]):
        args.moe_router_load_balancing_type = "seq_aux_loss"


@feature.check
def check_translations(args: Namespace) -> Iterator[str]:
    if listed := spellings.ROUTERS.keys() & balancing(args):
        yield f"{BALANCING} {min(listed)} is a whole router. List no other type beside it."
    if not args.num_experts:
        ours = {flag.name: getattr(args, flag.dest) or 0 for flag in NEED_EXPERTS}
        if given := [name for name, value in ours.items() if value > 0]:
            yield f"{', '.join(given)} would have no effect. Add --num-experts."
        return
    if (dense := args.first_k_dense_replace or 0) > 0 and dense >= (args.num_layers or dense + 1):
        yield f"--first-k-dense-replace {dense} leaves no layer with experts. Lower it."
    if args.n_shared_experts:
        if spellings.shared_size(args) < 1:
            yield "--n-shared-experts must be 0 or more, and needs --moe-ffn-hidden-size."
        elif spellings.shared_size(args) != args.moe_shared_expert_intermediate_size:
            yield (
                f"--n-shared-experts {args.n_shared_experts} makes {spellings.shared_size(args)} "
                "channels, and --moe-shared-expert-intermediate-size another number. Give one of "
                "them."
            )
    if args.seq_aux and "seq_aux_loss" not in balancing(args):
        yield f"--seq-aux does not combine with that {BALANCING}. List seq_aux_loss there instead."


@feature.check_config
def check_routing(config: Any) -> Iterator[str]:
    experts, topk = config.num_moe_experts, config.moe_router_topk
    for name in (*LOSSES, "--moe-router-group-score-topk"):
        if (value := getattr(config, dest_of(name)) or 0) < 0:
            yield f"{name} is {value}. It must be above 0."
        elif value and not (experts and config.moe_router_group_topk):
            yield f"{name} needs --num-experts, {GROUPS} and {GROUP_TOPK}. Add them."
    if not experts:
        return
    if not 1 <= topk <= experts:
        yield f"--moe-router-topk is {topk}. It must be from 1 to --num-experts {experts}."
    elif not config.moe_router_topk_limited_devices:
        yield from _check_groups(config)
    pattern = config.moe_layer_freq
    is_listed = isinstance(pattern, list)
    if not pattern or (is_listed and (len(pattern) != config.num_layers or set(pattern) - {0, 1})):
        yield (
            f"--moe-layer-freq is {pattern}. Give a period of at least 1, or a list with a 0 or "
            f"a 1 for each of --num-layers {config.num_layers}."
        )
    if "sinkhorn" in balancing(config) and (config.fix_router or config.norm_topk_prob):
        yield f"{BALANCING} sinkhorn takes neither --fix-router nor --norm-topk-prob. Remove them."


def _check_groups(config: Any) -> Iterator[str]:
    experts, topk = config.num_moe_experts, config.moe_router_topk
    groups, kept = config.moe_router_num_groups, config.moe_router_group_topk
    if groups is None:
        if kept:
            yield f"{GROUP_TOPK} needs {GROUPS}. Add it."
    elif groups < 1 or experts % groups:
        yield f"{GROUPS} {groups} does not divide --num-experts {experts}. Use a divisor."
    elif not kept:
        if groups > 1:
            yield f"{GROUPS} {groups} would have no effect. Add {GROUP_TOPK}."
    elif kept * (experts // groups) < topk:
        yield (
            f"{GROUP_TOPK} {kept} leaves {kept * (experts // groups)} experts, fewer than "
            f"--moe-router-topk {topk}. Keep more groups."
        )
    elif (best := config.moe_router_group_score_topk or 0) > experts // groups:
        yield f"--moe-router-group-score-topk {best} exceeds a group's experts. Lower it."
    elif kept > groups or (kept > topk and kept != groups and not best):
        # A group's score is the sum of its best topk // kept experts: of none, above topk.
        yield f"{GROUP_TOPK} {kept} exceeds {GROUPS} {groups} or --moe-router-topk. Lower it."


@feature.wrap(
    "megatron.core.transformer.moe.router:TopKRouter.routing",
    "Megatron can neither normalise a softmax's top k nor fix the choice of experts. Its "
    "statistics depend on padding, and its capacity on a rank's share of the tokens.",
    retire="The router's top-k function is part of the spec, and sees whole micro-batches.",
)
def change_routing(original: Callable, self: Any, logits: Any, padding_mask: Any) -> Any:
    from megatron.core.transformer.moe import router

    from mindspeed_adapter.layers.router import route
    from mindspeed_adapter.layers.router_statistics import route_real_tokens

    changed = partial(route, router.topk_routing_with_score_function, self.config)
    if (hashed := vars(self).pop("hashed", None)) is not None:
        changed = partial(changed, precomputed_indices=hashed)
    with swapped(router, topk_routing_with_score_function=changed):
        return route_real_tokens(original, self, logits, padding_mask)


@feature.wrap(
    "megatron.core.transformer.moe.moe_logging:MoEMetricsTracker.report",
    "It logs only the losses that Megatron has.",
)
def log_group_losses(original: Callable, track_names: Any) -> Any:
    from mindspeed_adapter.layers.router_statistics import GROUP_LOSSES

    ours = [name for name, dest in GROUP_LOSSES.items() if script_flag(dest)]
    if ours and track_names is not None:
        return original(track_names=[*track_names, *ours])
    return original()


@feature.wrap(
    "megatron.core.transformer.module:Float16Module.__init__",
    "It casts the routers' token counters and biases to 16 bits, which flips bias updates.",
    retire="The router's buffers keep their dtype.",
)
def keep_router_buffers(original: Callable, module: Any) -> None:
    from megatron.core.transformer.moe.router import Router

    routers = [each for each in module.modules() if isinstance(each, Router)]
    before = [dict(router.named_buffers(recurse=False)) for router in routers]
    original()
    for router, buffers in zip(routers, before, strict=True):
        for name, buffer in buffers.items():
            setattr(router, name, buffer)
