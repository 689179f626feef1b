"""Reading `train_rl`'s command line, in the driver and on each training rank."""

import os
import sys
from argparse import ArgumentParser, Namespace

from megatron.training.arguments import parse_and_validate_args

from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.features import all_flags
from mindspeed_adapter.messages import dest_of, flag_of
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.rl.flags import without_key

NEEDED_FIRST = ("--hf-checkpoint", "--actor-num-nodes", "--actor-num-gpus-per-node")
DROPOUT = "Dropout would move the ratio away from 1 before any update."
# Megatron or the model's config.json may turn these on.
ZEROED = {
    "--attention-dropout": DROPOUT,
    "--hidden-dropout": DROPOUT,
    "--moe-router-bias-update-rate": "Padding would count as the experts' load.",
}
UNREAD = {
    "--eval-iters": "RL evaluates on all of --eval-prompt-data.",
    "--log-interval": "RL logs every rollout.",
    "--moe-enable-routing-replay": "RL has --use-rollout-routing-replay.",
}
PATHS = ("save", "load", "ref_load", "pretrained_checkpoint")
RAYS_COPY = "/runtime_resources/working_dir_files/"


def parse(words: list[str]) -> Namespace:
    """Megatron's own validation, for a world of all the training ranks."""
    early = ArgumentParser("train_rl", add_help=False, allow_abbrev=False)
    for flag in all_flags():
        if flag.name in NEEDED_FIRST:
            early.add_argument(flag.name, **flag.parsing or {})
    first = early.parse_known_args(words)[0]
    os.environ["WORLD_SIZE"] = str(max(first.actor_num_nodes * first.actor_num_gpus_per_node, 1))
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists, on GPUs.
    if not (first.hf_checkpoint or {"-h", "--help"} & set(words)):
        raise AdapterError("RL needs --hf-checkpoint: the Hugging Face model that engines load.")

    def with_defaults(parser: ArgumentParser) -> ArgumentParser:
        parser.set_defaults(hf_model=first.hf_checkpoint, bf16=True)
        return parser

    with swapped(sys, argv=["train_rl", *words]):
        args = parse_and_validate_args(with_defaults)
    if args.rollout_batch_size is None:
        raise AdapterError("RL needs --rollout-batch-size.")
    # Validation is past, and checkpoints must record the model's own.
    args.max_position_embeddings = args.context_length
    typed = {word.partition("=")[0] for word in words}
    problems = [f"{why} Remove {name}." for name, why in UNREAD.items() if name in typed]
    for name, why in ZEROED.items():
        dest = dest_of(name)
        if getattr(args, dest) and name in typed:
            problems.append(f"{name} must be 0 in RL. {why}")
        setattr(args, dest, 0.0)
    for dest in ("save", "save_hf", "save_debug_rollout_data"):
        if (path := getattr(args, dest)) and RAYS_COPY in os.path.abspath(path):
            problems.append(
                f"{flag_of(dest)} is in Ray's copy of --working-dir, which it deletes. Move it."
            )
    raise_problems(problems)
    return args


def for_workers(args: Namespace, words: list[str]) -> list[str]:
    """The same flags with absolute paths, since Ray starts its workers in another folder."""
    words = [*without_key(words), "--num-rollout", str(args.num_rollout)]
    for dest in PATHS + ("hf_checkpoint",) * os.path.isdir(args.hf_checkpoint):
        if path := getattr(args, dest):
            words += [flag_of(dest), os.path.abspath(path)]
    return words
