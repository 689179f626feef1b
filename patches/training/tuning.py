"""Instruction tuning, and raw data at launch."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.data.options import RAW_FLAGS, positive
from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of

feature = Feature("tuning")

FOR_INSTRUCTIONS = ("pack", "neat_pack", "no_pad_to_seq_lengths", "no_shuffle")

feature.flag("--stage", "`sft` tunes on instructions, and `dpo` on preference pairs.", type=str)
feature.toggle("--is-instruction-dataset", "`--stage sft`.", status="alias")
feature.flag(
    "--output-prefix",
    "Where raw data is prepared, once. By default, under `prepared/` in the working folder.",
    type=str,
)
for _name, (_note, _parsing) in RAW_FLAGS.items():
    feature.flag(_name, _note, **_parsing)
feature.toggle("--pack", "Fill each sequence with whole samples.")
feature.toggle("--neat-pack", "`--pack`, with no attention between samples.")
feature.toggle("--no-pad-to-seq-lengths", "Pad each micro-batch only to its longest sample.")
feature.toggle(
    "--variable-seq-lengths",
    "Pipeline stages tell each other each micro-batch's shape, so its length may be any.",
)
feature.flag(
    "--pad-to-multiple-of",
    "Under `--no-pad-to-seq-lengths`, round that length up to a multiple of this.",
    type=positive,
    default=8,
)
feature.toggle(
    "--no-calculate-per-token-loss",
    "In tuning, weigh micro-batches equally, as MindSpeed-LLM does, and not by their trained "
    "tokens.",
)
feature.toggle("--no-shuffle", "Train on instruction samples in their order.")
feature.toggle(
    "--padded-samples",
    "No batch is short, since one epoch runs on into the next, as in Megatron. No sample is "
    "repeated to fill a batch.",
    status="alias",
)


@feature.translate
def find_data(args: Namespace) -> None:
    from mindspeed_adapter.data import launch

    launch.find_data(args)
    if args.is_instruction_dataset and not args.no_calculate_per_token_loss:
        args.calculate_per_token_loss = True


@feature.translate
def allow_varying_lengths(args: Namespace) -> None:
    # Megatron's validation resets its own name for this.
    args.lengths_vary = args.variable_seq_lengths or args.no_pad_to_seq_lengths
    args.lengths_vary |= args.stage == "dpo"  # A micro-batch has two sequences for each pair.
    if args.lengths_vary and args.moe_token_dispatcher_type == "allgather":
        # Megatron refuses varying lengths with its default dispatcher, even with no experts.
        args.moe_token_dispatcher_type = "alltoall"


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    if args.stage not in (None, "sft", "dpo"):
        yield f"--stage {args.stage} is not supported. Only sft and dpo are."
    if args.calculate_per_token_loss and args.no_calculate_per_token_loss:
        yield "--calculate-per-token-loss and its --no- form are both given. Keep one."
    if args.calculate_per_token_loss and args.ddp_average_in_collective:
        yield "--ddp-average-in-collective cannot take the mean over a step's tokens. Remove it."
    if not args.is_instruction_dataset:
        for dest in FOR_INSTRUCTIONS:
            if getattr(args, dest):
                yield f"{flag_of(dest)} needs instruction data, and --stage sft."
        return
    from mindspeed_adapter.data.launch import check_instructions

    yield from check_instructions(args)
    if args.mock_data or args.data_args_path or args.per_split_data_args_path:
        yield "Instruction data is named by --data-path, or --train-data-path and its kin."
    if args.chat_template:
        yield "An export would lose --chat-template. Put it in the tokenizer's chat_template.jinja."
    if args.multiple_validation_sets or args.eod_mask_loss:
        yield "--multiple-validation-sets and --eod-mask-loss are for pretraining text."


@feature.wrap(
    "megatron.training.arguments:validate_args",
    "Raw data is prepared once the flags are known to be good. And it forbids varying lengths.",
    retire="Megatron reads raw data.",
)
def prepare_data(original: Callable, args: Any) -> Any:
    from mindspeed_adapter.data import launch

    args = original()
    args.variable_seq_lengths = args.lengths_vary
    # One rank of each node. Where nodes share the folder, the second finds the work done.
    if os.environ.get("LOCAL_RANK", "0") == "0":
        launch.prepare(args)
    return args
