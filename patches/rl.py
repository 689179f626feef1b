"""The flags of `train_rl`, and what they mean for Megatron's own."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.patches.feature import Feature

feature = Feature("rl")

# The least value of each number.
LEAST: dict[str, float] = {}
BUFFER = 512 << 20
# Megatron's own training loop reads these, and `train_rl` has another.
OF_PRETRAINING = """
    data_path train_data_path valid_data_path test_data_path mock_data train_samples skip_train
    step_batch_size_schedule exit_interval exit_duration_in_mins exit_signal_handler profile
    tensorboard_dir wandb_project non_persistent_ckpt_type log_throughput log_params_norm
    check_for_spiky_loss check_weight_hash_across_dp_replicas_interval perform_rl_step stage
    check_for_large_grads is_instruction_dataset reset_attention_mask reset_position_ids
    pack neat_pack fix_sub_seq_length prompt_type map_keys max_samples manual_gc
    empty_unused_memory_level save_wgrads_interval save_dgrads_interval
""".split()  # noqa: SIM905
INCOMPATIBLE = {
    "calculate_per_token_loss": "The loss is a mean over responses.",
    "overlap_param_gather": "Weights must be whole after each step, to be sent.",
    "mtp_num_layers": "Prediction layers are not trained. Engines keep the checkpoint's.",
    "lora_target_modules": "Engines are sent whole weights, with no adapters.",
    "hybrid_layer_pattern": "Only transformer models are supported.",
    **dict.fromkeys(
        (
            "fix_router",
            "moe_expert_capacity_factor",
            "moe_input_jitter_eps",
            "moe_router_force_biased",
            "moe_router_force_load_balancing",
        ),
        "Engines would route otherwise.",
    ),
}


def _number(name: str, note: str, default: Any = None, least: float = 1, kind: type = int) -> None:
    LEAST[name] = least
    feature.flag(name, note, type=kind, default=default)


def _real(name: str, note: str, default: float | None = None, least: float = 0) -> None:
    _number(name, note, default, least, float)


def _choice(name: str, note: str, *choices: str) -> None:
    feature.flag(name, note, choices=choices, default=choices[0])


def _on(name: str, note: str) -> None:
    feature.flag(name, note, action="store_true")


_number("--actor-num-nodes", "Nodes that train.", 1)
_number("--actor-num-gpus-per-node", "Training ranks on each.", 8)
_number("--rollout-num-gpus", "Further devices, which generate.")
_number("--rollout-num-gpus-per-engine", "An engine's tensor-parallel size.", 1)
_number("--num-gpus-per-node", "A larger engine spans several nodes.", 8)
feature.flag("--actor-node-label", "`KEY=VALUE`. Only Ray nodes with this label train.", type=str)
feature.flag("--rollout-node-label", "The same, for the nodes that generate.", type=str)
feature.flag(
    "--rollout-engine",
    "By default `embedded` on the CPU, and `sglang` elsewhere.",
    choices=("sglang", "embedded"),
)
_real("--rollout-timeout", "Seconds that an engine may take to start, load or next reply.", 3600, 1)
feature.flag("--hf-checkpoint", "The tokenizer, and the engines' first weights.", type=str)
feature.flag(
    "--ref-load",
    "A Megatron checkpoint: the reference model, and the first weights if `--load` holds none. "
    "By default, `--hf-checkpoint`.",
    type=str,
)
_on("--fp32", "Train in fp32. Otherwise RL is in bf16, or `--fp16`.")

feature.flag("--prompt-data", "The prompts, in any format that `preprocess` reads.", type=str)
feature.flag("--input-key", "The column of text or messages.", default="input")
feature.flag("--label-key", "The column of answers.", type=str)
_on("--apply-chat-template", "Render each prompt as a conversation that awaits a reply.")
_on("--rollout-shuffle", "Shuffle the prompts in each epoch.")
_number("--rollout-seed", "Seeds that shuffle, and sampling without speculative decoding.", 42, 0)
feature.flag("--rm-type", "The reward.", choices=("deepscaler", "math"))
feature.flag("--custom-rm-path", "`module.function`, which scores in its place.", type=str)
_real("--rm-timeout", "Seconds after which a response scores 0.", 10, 0.1)
_number("--num-rollout", "Rounds of generation and training.")
_number("--rollout-batch-size", "Prompts in a round.")
_number("--n-samples-per-prompt", "Responses to each.", 1)
_number("--num-steps-per-rollout", "Optimizer steps in a round. It sets `--global-batch-size`.")
_number("--rollout-max-response-len", "The most new tokens. By default, what the context leaves.")
_real("--rollout-temperature", "It divides the trainer's logits too.", 1.0, 1e-3)
_real("--rollout-top-p", "Sample from this much of the probability.", 1.0, 1e-6)
feature.flag(
    "--rollout-stop-token-ids", "They end a response, and stay in it.", nargs="+", type=int
)
feature.flag("--eval-prompt-data", "Pairs of a name and a file.", nargs="+")
_number("--n-samples-per-eval-prompt", "Responses to each of their prompts.", 1)
_number("--eval-max-response-len", "By default, the rollout's.")
_real("--eval-top-p", "By default, the rollout's.", None, 1e-6)

_choice("--advantage-estimator", "A ratio for each token, or for each response.", "grpo", "gspo")
_real("--eps-clip", "How far below 1 the ratio is clipped.", 0.2)
_real("--eps-clip-high", "How far above. By default, the same.")
_on("--use-tis", "Weigh each token by the trainer's probability over the engine's.")
_real("--tis-clip", "That weight's ceiling.", 2.0)
_real("--tis-clip-low", "Its floor.", 0.0)
_on("--use-kl-loss", "Keep a reference model, and log the KL divergence from it.")
_choice("--kl-loss-type", "Its estimator.", "k1", "k2", "k3", "low_var_kl")
_real("--kl-loss-coef", "Its weight in the loss.", 0.0)
_real("--kl-coef", "Only 0: GRPO and GSPO put no KL penalty in the reward.", 0.0)
_real("--entropy-coef", "The weight of the entropy bonus.", 0.0)
_on("--use-dynamic-batch-size", "Pack samples up to `--max-tokens-per-gpu`.")
_number("--max-tokens-per-gpu", "A pack holds this many tokens times the CP size.")
_on("--balance-data", "Give data-parallel ranks similar token counts.")

_choice("--update-weight-mode", "Send all weights, or those that changed.", "full", "delta")
_choice("--update-weight-transport", "By broadcast, or through a folder.", "nccl", "disk")
_choice("--update-weight-encoding", "How changes are written.", "indices", "deltas", "deltas_zstd")
feature.flag("--update-weight-delta-dir", "That folder, which all hosts share.", type=str)
_on("--update-weight-delta-keep-files", "Leave each update there.")
feature.flag(
    "--update-weight-local-dir",
    "Where each engine host keeps its copy of the checkpoint. By default, the temporary folder.",
    type=str,
)
_number("--update-weight-buffer-size", "The most bytes in one part of an update.", BUFFER, 1024)
_number(
    "--sglang-update-weight-delta-chunk-bytes",
    "The most bytes of the checkpoint that a receiver's thread copies at once.",
    BUFFER,
    1024,
)
_number("--sglang-update-weight-delta-read-workers", "A receiver's threads.", 4)
feature.flag(
    "--colocate",
    "Engines and trainers do not share devices. Give engines their own, with `--rollout-num-gpus`.",
    status="refused",
    action="store_true",
)


def is_rl(args: Namespace) -> bool:
    return getattr(args, "rollout_batch_size", None) is not None


@feature.translate
def imply_megatron_flags(args: Namespace) -> None:
    if not is_rl(args):
        return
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
    # No pack depends on these two. They are its usual size, for Megatron's checks and `plan`.
    cp = args.context_parallel_size
    tokens = (args.max_tokens_per_gpu or 0) * cp or args.rollout_max_response_len or 1
    tokens += -tokens % max(2 * cp * args.tensor_model_parallel_size, 1)
    args.seq_length = args.seq_length or tokens
    vars(args).setdefault("context_length", args.max_position_embeddings)
    args.max_position_embeddings = max(args.max_position_embeddings or 0, args.seq_length)


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    if not is_rl(args):
        if given := [f.name for f in feature.flags if f.is_set(args)]:
            yield (
                f"{', '.join(given)}: only `-m mindspeed_adapter.train_rl` reads these, and it "
                "needs --rollout-batch-size."
            )
        return
    values = {flag.name: getattr(args, flag.dest) for flag in feature.flags}
    low = [n for n, least in LEAST.items() if values[n] is not None and not values[n] >= least]
    yield from (f"{name} is {values[name]}. It must be at least {LEAST[name]}." for name in low)
    for name in ("--hf-checkpoint", "--prompt-data", "--num-rollout", "--rollout-num-gpus"):
        if values[name] is None:
            yield f"RL needs {name}."
    for dest in OF_PRETRAINING:
        if getattr(args, dest) not in (None, False, -1):
            yield f"{flag_of(dest)} is not supported in RL. Remove it."
    for dest, reason in INCOMPATIBLE.items():
        if getattr(args, dest, None):
            yield f"{flag_of(dest)} is not supported in RL. {reason} Remove it."
    if not low:
        yield from _check_sizes(args)
    yield from (message for is_wrong, message in _pairs(args) if is_wrong)


def _check_sizes(args: Namespace) -> Iterator[str]:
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


def _pairs(a: Namespace) -> list[tuple[Any, str]]:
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
