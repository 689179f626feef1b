"""Reading `train_rl`'s command line, in the driver and on each training rank."""

import os
import sys
from argparse import ArgumentParser, Namespace

from megatron.training.arguments import parse_and_validate_args

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patches.rl import feature
from mindspeed_adapter.patching.swap import swapped

NEEDED_FIRST = ("--hf-checkpoint", "--actor-num-nodes", "--actor-num-gpus-per-node")


def parse(words: list[str]) -> Namespace:
    """Megatron's own validation, for a world of all the training ranks."""
    early = ArgumentParser("train_rl", add_help=False, allow_abbrev=False)
    for flag in feature.flags:
        if flag.name in NEEDED_FIRST:
            early.add_argument(flag.name, **flag.parsing or {})
    first = early.parse_known_args(words)[0]
    os.environ["WORLD_SIZE"] = str(max(first.actor_num_nodes * first.actor_num_gpus_per_node, 1))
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
    return args
