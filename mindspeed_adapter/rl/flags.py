"""What the flags of `train_rl` mean for Megatron's own, and for each other."""

import importlib.util
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.features import FOR_NPU
from mindspeed_adapter.messages import flag_of

LABELLED = ("deepscaler", "math", "dapo", "f1")
REWARDS = (*LABELLED, "gpqa", "ifbench", "random", "remote_rm")
NEVER = 10**9
NEEDS = {
    "use_wandb": """rollout_wandb_project wandb_group wandb_team wandb_host wandb_mode wandb_dir
        disable_wandb_random_suffix""",
    "use_tensorboard": "tb_project_name tb_experiment_name",
    "apply_chat_template": "apply_chat_template_kwargs",
    "custom_rm_path": "group_rm",
    "num_experts": "use_rollout_routing_replay",
}


def plain(args: Namespace) -> Namespace:
    """For another process. Unpickling Megatron's own types would import it there."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, dict):
            return all(map(is_plain, value.values() if type(value) is dict else value))
        return type(value) in (str, int, float, bool, type(None))

    return Namespace(**{name: x for name, x in vars(args).items() if is_plain(x)})


def without_key(words: list[str]) -> list[str]:
    """With the value of `--wandb-key` blank."""
    pairs = zip(["", *words], words, strict=False)
    return ["" if x == "--wandb-key" else re.sub("(?<=^--wandb-key=).*", "", y) for x, y in pairs]


def imply_megatron_flags(args: Namespace) -> None:
    args.bf16 = not (args.fp16 or args.fp32)
    args.use_distributed_optimizer = True
    args.check_for_nan_in_loss_and_grad = False  # It needs Megatron's loop. Ours always checks.
    args.micro_batch_size = args.micro_batch_size or 1
    args.pretrained_checkpoint = args.pretrained_checkpoint or args.ref_load
    # The schedule's length follows --num-rollout, which a resumed run may raise.
    args.override_opt_param_scheduler = not args.use_checkpoint_opt_param_scheduler
    args.save_interval = args.save_interval or NEVER
    args.over_sampling_batch_size = args.over_sampling_batch_size or args.rollout_batch_size
    args.moe_enable_routing_replay |= args.use_rollout_routing_replay
    if args.log_probs_chunk_size > 0:
        args.loss_chunk_size = args.log_probs_chunk_size
    if args.rm_type == "dapo":
        args.reward_key = args.reward_key or "score"
    if args.colocate and args.rollout_num_gpus is None:
        args.rollout_num_gpus = args.actor_num_nodes * args.actor_num_gpus_per_node
    if args.colocate:  # An engine on trainers' devices cannot have more of a node than they do.
        args.num_gpus_per_node = min(args.num_gpus_per_node, args.actor_num_gpus_per_node)
    for dest in ("offload_train", "offload_rollout"):
        if getattr(args, dest) is None:
            setattr(args, dest, args.colocate or args.offload)
    # RL does these itself. Megatron would open a second log, and count each micro-batch's tokens.
    for dest in ("wandb_project", "tensorboard_dir", "calculate_per_token_loss"):
        vars(args).setdefault(f"rollout_{dest}", getattr(args, dest))
        setattr(args, dest, False if dest.endswith("loss") else None)
    args.use_tensorboard |= bool(args.rollout_tensorboard_dir)
    if args.wandb_key:  # Arguments are printed, and stored in checkpoints.
        os.environ["WANDB_API_KEY"], args.wandb_key = args.wandb_key, None
    if args.eps_clip_high is None:
        args.eps_clip_high = args.eps_clip
    if args.moe_token_dispatcher_type == "allgather":  # It needs equal lengths on all ranks.
        args.moe_token_dispatcher_type = "alltoall"
    samples = args.rollout_batch_size * args.n_samples_per_prompt
    steps = max(args.num_steps_per_rollout or 1, 1)
    args.global_batch_size = max(args.global_batch_size or samples // steps, 1)
    args.train_iters = (
        args.train_iters or (args.num_rollout or 1) * samples // args.global_batch_size
    )
    # No packed sequence depends on these. They are its usual size, for Megatron's checks and
    # `plan`.
    cp = args.context_parallel_size
    tokens = (args.max_tokens_per_gpu or 0) * cp or args.rollout_max_response_len or 1
    tokens += -tokens % max(2 * cp * args.tensor_model_parallel_size, 1)
    args.seq_length = args.seq_length or tokens
    vars(args).setdefault("context_length", args.max_position_embeddings)
    args.max_position_embeddings = max(args.max_position_embeddings or 0, args.seq_length)


def check_sizes(args: Namespace) -> Iterator[str]:
    samples, size = args.rollout_batch_size * args.n_samples_per_prompt, args.global_batch_size
    if samples % size or args.num_steps_per_rollout not in (None, samples // size):
        yield (
            f"A rollout has {samples} samples, which must be --num-steps-per-rollout times "
            "--global-batch-size. Give one of the two, as a divisor of that."
        )
    each, node = args.rollout_num_gpus_per_engine, args.num_gpus_per_node
    if (args.rollout_num_gpus or 0) % each:
        yield f"--rollout-num-gpus must be a multiple of --rollout-num-gpus-per-engine {each}."
    if each > node and each % node:
        yield f"--rollout-num-gpus-per-engine must be a multiple of --num-gpus-per-node {node}."
    if args.colocate and args.actor_num_gpus_per_node % min(each, node):
        yield "--colocate needs --rollout-num-gpus-per-engine to divide --actor-num-gpus-per-node."
    if args.over_sampling_batch_size < args.rollout_batch_size:
        yield "--over-sampling-batch-size must be at least --rollout-batch-size."


def reward_problems(args: Namespace, kind: str) -> Iterator[str]:
    kind = kind.removeprefix("boxed_")
    if kind not in REWARDS:
        yield f"There is no reward {kind!r}. --rm-type takes {', '.join(REWARDS)}."
    if kind == "remote_rm" and not (args.rm_url or "").startswith(("http://", "https://")):
        yield "--rm-type remote_rm needs an --rm-url that starts with http:// or https://."
    if kind == "ifbench" and not importlib.util.find_spec("ifbench"):
        yield "--rm-type ifbench needs IFBench's checkers. Run `pip install ifbench`."


def needs(args: Namespace) -> Iterator[str]:
    """Flags that would do nothing by themselves, and paths with a place for a number."""
    for needed, dests in NEEDS.items():
        for dest in dests.split() if not getattr(args, needed) else ():
            if getattr(args, dest):
                yield f"{flag_of(dest.replace('rollout_w', 'w'))} needs {flag_of(needed)}."
    if args.rm_type and not args.custom_rm_path:
        yield from reward_problems(args, args.rm_type)
    for dest, example in (("save_hf", 0), ("save_debug_rollout_data", "eval_0")):
        try:
            (getattr(args, dest) or "").format(rollout_id=example)
        except (LookupError, ValueError, AttributeError, TypeError):
            yield f"The only braces that {flag_of(dest)} may have are {{rollout_id}}."


def conflicts(a: Namespace) -> list[tuple[Any, str]]:
    """Flags that need or exclude each other."""
    is_disk, names = a.update_weight_transport == "disk", (a.eval_prompt_data or [])[::2]
    return [
        (a.lr is None, "There is no learning rate. Pass --lr."),
        (not (a.rm_type or a.custom_rm_path), "RL needs --rm-type or --custom-rm-path."),
        (not (a.num_rollout or a.num_epoch), "RL needs --num-rollout or --num-epoch."),
        (
            a.rm_type in LABELLED and not (a.label_key or a.custom_rm_path),
            "--rm-type needs --label-key.",
        ),
        (
            a.colocate
            and a.rollout_node_label
            and a.rollout_num_gpus <= a.actor_num_nodes * a.actor_num_gpus_per_node,
            "Under --colocate the engines are on the trainers' nodes. Remove --rollout-node-label.",
        ),
        (0 in (a.rollout_top_k, a.eval_top_k), "A top-k is at least 1, or -1 for all tokens."),
        (
            a.rollout_top_p < 1 and a.rollout_top_k > 0 and FOR_NPU.holds(),
            "On an NPU, SGLang combines --rollout-top-p with --rollout-top-k in one of two ways, "
            "and the trainer cannot know which. Remove one.",
        ),
        (
            not isinstance(a.apply_chat_template_kwargs, dict | None),
            """--apply-chat-template-kwargs is a JSON object, such as '{"name": false}'.""",
        ),
        (a.kl_coef, "GRPO and GSPO ignore --kl-coef. Use --use-kl-loss with --kl-loss-coef."),
        (a.kl_loss_coef and not a.use_kl_loss, "--kl-loss-coef needs --use-kl-loss."),
        (a.tis_clip_low > a.tis_clip, "--tis-clip-low is above --tis-clip. Exchange them."),
        (max(a.rollout_top_p, a.eval_top_p or 0) > 1, "A top-p must be at most 1."),
        (len(a.eval_prompt_data or ()) % 2, "--eval-prompt-data takes pairs: a name, then a file."),
        (len(set(names)) < len(names), "--eval-prompt-data has one name twice. Rename a set."),
        (
            a.use_dynamic_batch_size != (a.max_tokens_per_gpu is not None),
            "--use-dynamic-batch-size and --max-tokens-per-gpu need each other.",
        ),
        (
            a.use_dynamic_batch_size and a.micro_batch_size > 1,
            "--use-dynamic-batch-size takes the place of --micro-batch-size. Remove one.",
        ),
        (
            is_disk != bool(a.update_weight_delta_dir),
            "--update-weight-transport disk and --update-weight-delta-dir need each other.",
        ),
        (
            a.update_weight_delta_keep_files and not is_disk,
            "--update-weight-delta-keep-files needs --update-weight-transport disk.",
        ),
        (not a.use_flash_attn, "RL packs its samples, which needs flash attention. Leave it on."),
    ]
