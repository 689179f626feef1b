"""What the flags of `train_rl` mean for Megatron's own, and for each other."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any


def imply_megatron_flags(args: Namespace) -> None:
    args.bf16 = not (args.fp16 or args.fp32)
    args.use_distributed_optimizer = True
    args.check_for_nan_in_loss_and_grad = False  # It needs Megatron's loop. Ours always checks.
    args.micro_batch_size = args.micro_batch_size or 1
    args.pretrained_checkpoint = args.pretrained_checkpoint or args.ref_load
    # The schedule's length follows --num-rollout, which a resumed run may raise.
    args.override_opt_param_scheduler = not args.use_checkpoint_opt_param_scheduler
    args.save_interval = args.save_interval or args.num_rollout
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


def conflicts(a: Namespace) -> list[tuple[Any, str]]:
    """Flags that need or exclude each other."""
    is_disk = a.update_weight_transport == "disk"
    return [
        (a.lr is None, "There is no learning rate. Pass --lr."),
        (not (a.rm_type or a.custom_rm_path), "RL needs --rm-type or --custom-rm-path."),
        (a.rm_type and not (a.label_key or a.custom_rm_path), "--rm-type needs --label-key."),
        (a.kl_coef, "GRPO and GSPO ignore --kl-coef. Use --use-kl-loss with --kl-loss-coef."),
        (a.kl_loss_coef and not a.use_kl_loss, "--kl-loss-coef needs --use-kl-loss."),
        (a.tis_clip_low > a.tis_clip, "--tis-clip-low is above --tis-clip. Exchange them."),
        (max(a.rollout_top_p, a.eval_top_p or 0) > 1, "A top-p must be at most 1."),
        (len(a.eval_prompt_data or ()) % 2, "--eval-prompt-data takes pairs: a name, then a file."),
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
