"""`mindspeed-adapter preprocess`: raw text to Megatron's indexed datasets."""

import argparse
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tqdm import tqdm

from mindspeed_adapter.data.files import FORMATS, InputFile, find_files
from mindspeed_adapter.data.pretraining import write_pretraining_data
from mindspeed_adapter.data.rows import ReadOptions, Row, read_rows
from mindspeed_adapter.data.tokenizer import load_tokenizer
from mindspeed_adapter.errors import AdapterError

# The other flags of Megatron's and MindSpeed-LLM's preprocess_data.py, under the reason for each.
NO_EFFECT = {
    "input is always streamed, with no cache": "--streaming --cache-dir --overwrite-cache",
    "--workers sets the parallelism": "--partitions --n-subs",
    "rows always keep their order": "--keep-sequential-samples --seed",
    "Megatron has one dataset format": "--dataset-impl",
    "the vocabulary is padded at training time": (
        "--make-vocab-size-divisible-by --pad-vocab-size-to --padded-vocab-size "
        "--no-pad-vocab-size --vocab-extra-ids"
    ),
    "pretraining text has no template": "--chat-template",
}
REFUSED = {
    "split the text beforehand, and give each document as a list of sentences": (
        "--split-sentences --keep-newlines --lang"
    ),
    "set --workers to the number of free cores": (
        "--find-optimal-num-workers --workers-to-check --max-documents --performance-dir"
    ),
    "it is for fine-tuning data, and this command prepares pretraining text": (
        "--prompt-type --prompt-type-path --map-keys --pack --neat-pack --enable-thinking "
        "--dataset-additional-keys --placeholder-token --reward-tokens"
    ),
    "prepare each dataset alone, and blend them with --data-path in training": (
        "--datasets --dataset-dir --mix-strategy --interleave-probs --merge-group-keys"
    ),
    "download the data, and name its files with --input": "--hf-datasets-params --script-data-dir",
    "training joins documents into full sequences, so they are not padded": "--pad-to-multiple-of",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--input", required=True, help="a file, a folder, or a quoted pattern")
    add("--input-format", choices=sorted(set(FORMATS.values())), help="default: by extension")
    add("--json-keys", nargs="+", default=["text"], help="columns to read (default: text)")
    add("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    add("--delimiter", type=_delimiter, help="CSV separator, or 'tab' (default: the header's)")
    add("--no-quoting", action="store_true", help="quotes in CSV and TSV are ordinary text")
    add("--max-samples", type=_positive, help="read only this many rows")
    add("--handler-name", default="GeneralPretrainHandler", help="only GeneralPretrainHandler")

    add = parser.add_argument_group("output").add_argument
    add("--output-prefix", required=True, help="writes PREFIX_text_document.{bin,idx}")
    add("--append-eod", action="store_true", help="end each document with the end-of-text token")
    add("--seq-length", type=_positive, help="drop documents of this many tokens or more")
    add("--workers", type=_positive, default=1, help="processes that tokenize (default: 1)")
    add("--log-interval", type=_positive, help="also print a line every this many rows")

    _add_tokenizer_arguments(parser)
    for table, action in ((NO_EFFECT, _NoEffect), (REFUSED, _Refused)):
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
    if args.handler_name not in ("", "GeneralPretrainHandler"):
        raise AdapterError(
            f"--handler-name {args.handler_name} is not supported: this command prepares "
            "pretraining text (GeneralPretrainHandler). Choose its column with --json-keys."
        )
    files, left_out = find_files(args.input, args.input_format)
    if len(files) + len(left_out) > 1:
        counts = Counter(file.format for file in files)
        _note(
            "reading " + ", ".join(f"{count} {kind}" for kind, count in counts.items()) + " files"
        )
    for path in left_out:
        _note(f"leaving out {path}: unknown extension")

    # Schedulers stop a job with SIGTERM. As an exception, it lets the partial files be removed.
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        _prepare(args, files)
    except KeyboardInterrupt:
        _note("interrupted")
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _prepare(args: argparse.Namespace, files: list[InputFile]) -> None:
    tokenizer = load_tokenizer(args)
    columns = list(dict.fromkeys(args.json_keys))
    options = ReadOptions(args.encoding, args.delimiter, quoted=not args.no_quoting)
    with tqdm(
        total=sum(file.path.stat().st_size for file in files),
        desc="preprocess",
        unit="B",
        unit_scale=True,
        mininterval=0.1 if sys.stderr.isatty() else 10,  # A log file keeps every redraw.
    ) as bar:
        rows = islice(read_rows(files, columns, options, bar.update), args.max_samples)
        summaries = write_pretraining_data(
            _logged(rows, args.log_interval),
            tokenizer,
            args.output_prefix,
            columns,
            append_eod=args.append_eod,
            drop_length=args.seq_length,
            workers=args.workers,
        )
    for summary in summaries:
        print(summary)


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
        choices=["PretrainedFromHF", *SUPPORTED_TOKENIZERS],
        default="PretrainedFromHF",
        metavar="TYPE",
        help="one of %(choices)s (default: %(default)s)",
    )
    add("--tokenizer-name-or-path", help="a Hugging Face tokenizer's folder or Hub name")
    add("--tokenizer-not-use-fast", action="store_true", help="as --tokenizer-hf-no-use-fast")


class _NoEffect(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        _note(f"{flag} has no effect: {self.const}")


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        raise AdapterError(f"{flag} is not supported: {self.const}.")


def _logged(rows: Iterable[Row], interval: int | None) -> Iterator[Row]:
    for count, row in enumerate(rows, start=1):
        yield row
        if interval and count % interval == 0:
            _note(f"read {count:,} rows")


def _note(message: str) -> None:
    tqdm.write(f"preprocess: {message}", file=sys.stderr)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected one character or 'tab', not {text!r}")
    return text
