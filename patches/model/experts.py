"""Routed experts: their grouped GEMM, their layout over the ranks, and their recomputation."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import log_rank_0

feature = Feature("experts")

CHECKPOINTING = "megatron.training.checkpointing"
EXTEND = "--moe-tp-extend-ep"
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"

feature.flag(
    "--moe-grouped-gemm",
    "One grouped matmul for all of a rank's experts. The parameters and checkpoints stay those "
    "of sequential experts.",
)
feature.toggle(EXTEND, f"`{ETP} 1`, with EP multiplied by TP.", status="alias")
feature.flag(
    "--moe-zero-memory",
    "Either level is `--recompute-modules moe`, under any `--recompute-granularity`: a MoE layer "
    "keeps only its input. MindSpeed's levels keep more, and recompute less.",
    status="alias",
    config="model",
    choices=("disable", "level0", "level1"),
    default="disable",
)
feature.flag(
    "--moe-intermediate-size",
    "`--moe-ffn-hidden-size`.",
    status="alias",
    dest="moe_ffn_hidden_size",
    type=int,
)
feature.toggle(
    "--shared-expert-gate",
    "`--moe-shared-expert-gate`.",
    status="alias",
    dest="moe_shared_expert_gate",
)


@feature.translate
def extend_experts_over_tp(args: Namespace) -> None:
    # Megatron is about to fill it in, and a checkpoint's layout may be known only from this.
    is_stated = args.moe_tp_extend_ep or args.expert_tensor_parallel_size is not None
    vars(args).setdefault("states_expert_layout", is_stated)
    if not args.moe_tp_extend_ep or any(check_extension(args)):
        return
    args.expert_tensor_parallel_size = 1
    if not getattr(args, "ep_is_extended", False):
        args.expert_model_parallel_size *= args.tensor_model_parallel_size
        args.ep_is_extended = True
        log_rank_0(f"{EXTEND} makes {EP} {args.expert_model_parallel_size} and {ETP} 1.")


@feature.check
def check_extension(args: Namespace) -> Iterator[str]:
    if not args.moe_tp_extend_ep:
        return
    tp, ep = args.tensor_model_parallel_size, args.expert_model_parallel_size
    if not args.num_experts:
        yield f"{EXTEND} would have no effect. Add --num-experts."
    elif args.expert_tensor_parallel_size not in (None, 1):
        yield f"{EXTEND} keeps each expert whole. Remove it, or {ETP}."
    elif getattr(args, "moe_router_topk_limited_devices", None):  # Its groups are the EP ranks.
        yield f"{EXTEND} would change the router's groups. Give them as --moe-router-num-groups."
    elif not getattr(args, "ep_is_extended", False) and args.num_experts % max(1, tp * ep):
        yield (
            f"{EXTEND} deals the experts to TP {tp} x EP {ep} ranks, and {tp * ep} does not divide "
            f"--num-experts {args.num_experts}. Lower {EP}, or remove the flag."
        )


@feature.check
def check_there_are_experts(args: Namespace) -> Iterator[str]:
    if args.moe_zero_memory != "disable" and not args.num_experts:
        yield "--moe-zero-memory would have no effect. Add --num-experts."
    has_shared = args.moe_shared_expert_intermediate_size
    if args.moe_shared_expert_gate and not has_shared:
        yield "--shared-expert-gate would have no effect. Add --n-shared-experts."
    if args.moe_latent_size and (args.moe_alltoall_overlap_comm or args.moe_shared_expert_overlap):
        yield (
            "The shared expert does not read the latent, so --moe-latent-size takes neither "
            "--moe-alltoall-overlap-comm nor --moe-shared-expert-overlap. Remove them."
        )


@feature.wrap(
    "megatron.core.transformer.moe.moe_layer:MoELayer.__init__",
    "It recomputes a MoE layer only under selective granularity, which excludes the full one.",
    retire="`--recompute-modules` combines with full recomputation.",
)
def recompute_layer(original: Callable, self: Any) -> None:
    original()
    if self.config.moe_zero_memory != "disable":
        self.moe_layer_recompute = True


@feature.wrap(
    f"{CHECKPOINTING}:load_args_from_checkpoint",
    f"Under `{EXTEND}`, our checkpoints store EP multiplied by TP, and MindSpeed's do not.",
)
def multiply_once(original: Callable, args: Any) -> Any:
    result = original()
    if isinstance(result, tuple) and args.use_mp_args_from_checkpoint_args:
        saved = vars(result[1])
        was_given = saved.get("moe_tp_extend_ep", False)
        if "expert_model_parallel_size" in saved:
            args.moe_tp_extend_ep |= was_given
            args.ep_is_extended = saved.get("ep_is_extended", not was_given)
    return result


@feature.wrap(
    f"{CHECKPOINTING}:get_checkpoint_name",
    f"Under `{EXTEND}`, MindSpeed numbers its rank folders by the EP that was typed.",
)
def find_extended_rank(original: Callable, expert_parallel: bool | None) -> str:
    from mindspeed_adapter.checkpoints.legacy.extended import rank_file

    return rank_file(original) if expert_parallel is None else original()
