"""`mindspeed-adapter preprocess`: raw text or instructions to Megatron's indexed datasets."""

import argparse
import signal
import sys
from collections import Counter
from typing import Any

from mindspeed_adapter.data.options import RAW_FLAGS, positive
from mindspeed_adapter.data.preparation import Preparation
from mindspeed_adapter.data.tokenizer import OF_MINDSPEED
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger
from mindspeed_adapter.refused import IN_PREPROCESS

# The flags of Megatron's and MindSpeed-LLM's preprocess_data.py that have no effect, by reason.
NO_EFFECT = {
    "input is always streamed, with no cache": "--streaming --cache-dir --overwrite-cache",
    "--workers sets the parallelism": "--partitions --n-subs",
    "rows always keep their order": "--keep-sequential-samples --seed",
    "Megatron has one dataset format": "--dataset-impl",
    "the vocabulary is padded at training time": (
        "--make-vocab-size-divisible-by --pad-vocab-size-to --padded-vocab-size "
        "--no-pad-vocab-size --vocab-extra-ids"
    ),
    "samples are packed by the same flag in training": "--pack --neat-pack",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--input", required=True, help="a file, a folder, or a quoted pattern")
    add("--output-prefix", required=True, help="writes PREFIX_*_document.{bin,idx}")
    for flag, (text, parsing) in RAW_FLAGS.items():
        add(flag, help=text, **parsing)
    add("--seq-length", type=positive, help="cut samples to it; drop documents as long as it")
    add("--log-interval", type=positive, help="also print a line every this many rows")

    _add_tokenizer_arguments(parser)
    for table, action in ((NO_EFFECT, _NoEffect), (IN_PREPROCESS, _Refused)):
        for reason, flags in table.items():
            parser.add_argument(
                *flags.split(),
                action=action,
                const=reason,
                nargs="*",
                dest=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )


def run(args: argparse.Namespace) -> int:
    job = Preparation(args.input, args.output_prefix, args)
    if len(job.files) + len(job.left_out) > 1:
        counts = Counter(file.format for file in job.files)
        logger.warning(
            "reading " + ", ".join(f"{count} {kind}" for kind, count in counts.items()) + " files"
        )

    # Schedulers stop a job with SIGTERM. As an exception, it lets the partial files be removed.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        print(job.refresh(args.seq_length, force=True, log_interval=args.log_interval))
    except KeyboardInterrupt:
        logger.warning("interrupted")
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _add_tokenizer_arguments(parser: argparse.ArgumentParser) -> None:
    from megatron.core.tokenizers.utils.build_tokenizer import SUPPORTED_TOKENIZERS
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.config import TokenizerConfig

    # Training's own flags, less those declared here.
    ours = ["tokenizer_type", "padded_vocab_size", "pad_vocab_size", "vocab_extra_ids"]
    factory = ArgumentGroupFactory(TokenizerConfig, exclude=[*ours, "chat_template"])
    add = factory.build_group(parser, "tokenizer").add_argument
    parser.set_defaults(chat_template=None)
    add(
        "--tokenizer-type",
        choices=[*OF_MINDSPEED, *SUPPORTED_TOKENIZERS],
        default="PretrainedFromHF",
        metavar="TYPE",
        help="one of %(choices)s (default: %(default)s)",
    )
    add("--tokenizer-name-or-path", help="a Hugging Face tokenizer's folder or Hub name")
    add("--tokenizer-not-use-fast", action="store_true", help="as --tokenizer-hf-no-use-fast")


class _NoEffect(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        logger.warning(f"{flag} has no effect: {self.const}")


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        raise AdapterError(f"{flag} is not supported. {self.const}")
