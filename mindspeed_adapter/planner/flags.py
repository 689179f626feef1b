"""The real validation of a job's flags, apart from whatever would touch its files."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.training import arguments

from mindspeed_adapter import features
from mindspeed_adapter.data.launch import PATHS
from mindspeed_adapter.data.tokenizer import SENTENCEPIECE
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import flags as hf_flags
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.training.text import check_launcher_flags

# Llama 2's, for a SentencePiece file that is absent.
ASSUMED_VOCABULARY = 32_000
FILES = (
    *PATHS,
    *("data_args_path", "per_split_data_args_path"),
    *("tensorboard_dir", "wandb_project", "enable_one_logger"),
)
# These are validated, and then kept from loading, starting workers, or judging values.
AFTER_VALIDATION = """
    load pretrained_checkpoint hf_model enable_hf2mg_convert moe_use_upcycling ckpt_convert_format
    async_save check_for_nan_in_loss_and_grad check_for_spiky_loss
""".split()  # noqa: SIM905


def validate(words: list[str]) -> Namespace:
    """Parse and check as a launch does, and set Megatron's globals. Notices are printed."""
    sys.argv = ["plan", *_without_engine_flags(words)]
    with (
        swapped(arguments, validate_args=partial(_without_files, arguments.validate_args)),
        swapped(features, dry_run=True),
        swapped(Source, download=_nothing, open=_nothing),
        swapped(hf_flags, keep_cache=_nothing),
    ):
        args = arguments.parse_and_validate_args()
    if args.rollout_batch_size is not None:
        args.dataloader_inter_document_masking = True  # Its micro-batches are packed sequences.
    else:
        try:
            with swapped(args, mock_data=True, fake_process_group=True):
                check_launcher_flags(args)
        except AdapterError as error:  # The plan holds for a script of the user's own, too.
            log_rank_0(
                f"The adapter's launchers would refuse the job. {' '.join(str(error).split())}"
            )
    vars(args).update(dict.fromkeys(AFTER_VALIDATION), lr=args.lr or 1.0)
    if not args.train_samples:
        args.train_iters = args.train_iters or 10**9
    if args.moe_expert_capacity_factor is not None and not args.moe_pad_expert_input_to_capacity:
        args.moe_expert_capacity_factor = None  # The choice is marked in floats.
        log_rank_0("No token is dropped here, whatever --moe-expert-capacity-factor.")
    return args


def _without_engine_flags(words: list[str]) -> list[str]:
    """`--sglang-*` flags and their values belong to an RL job's engines."""
    kept, is_kept = [], True
    for word in words:
        is_kept = not word.startswith("--sglang-") if word.startswith("--") else is_kept
        kept += [word] * is_kept
    return kept


def _without_files(validate_args: Callable, args: Namespace, defaults: dict) -> Any:
    vars(args).update(dict.fromkeys(FILES))
    if args.enable_hf2mg_convert and args.load and not os.path.exists(args.load):
        log_rank_0(f"{args.load} is absent, so the flags alone describe the model.")
        args.enable_hf2mg_convert, args.model_type_hf, args.mg_save_dir = False, None, None
    if (path := args.nccl_communicator_config_path) and not os.path.isfile(path):
        log_rank_0(f"{path} is absent, so no group has a hccl_buffer_size of its own.")
        args.nccl_communicator_config_path = None
    problem = _replace_absent_tokenizer(args)
    try:
        validate_args(args, defaults)
    except AdapterError as error:
        raise AdapterError(f"{error}\nAlso: {problem}" if problem else error) from error
    if problem:
        raise AdapterError(problem)


def _replace_absent_tokenizer(args: Namespace) -> str | None:
    """Only its size matters. Returns a problem if nothing tells that."""
    path = args.tokenizer_name_or_path or args.tokenizer_model or args.vocab_file
    if path and os.path.exists(path):
        return None
    kind, absent = args.tokenizer_type, f"The tokenizer {path} is absent" if path else None
    args.tokenizer_type, args.tokenizer_name_or_path = "NullTokenizer", None
    args.tokenizer_model = None
    if args.hf_model or args.enable_hf2mg_convert:
        return None
    if args.padded_vocab_size:
        args.vocab_size = args.vocab_size or args.padded_vocab_size
    elif not args.vocab_size:
        remedy = "Add --vocab-size with the number of its tokens."
        if kind not in SENTENCEPIECE:
            return f"{absent or 'No tokenizer is named'}, so the vocabulary is unknown. {remedy}"
        args.vocab_size, args.is_vocabulary_assumed = ASSUMED_VOCABULARY, True
        log_rank_0(f"{absent}, so {ASSUMED_VOCABULARY:,} tokens are assumed. {remedy}")
    return None


def _nothing(*args: Any) -> None:
    return None
