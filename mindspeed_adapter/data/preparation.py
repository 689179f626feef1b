"""Preparing raw data, and knowing when that has been done already."""

import hashlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from mindspeed_adapter.data import instructions
from mindspeed_adapter.data.chat import Chat
from mindspeed_adapter.data.conversations import TEXT_HANDLER, choose_handler, conversations
from mindspeed_adapter.data.files import find_files
from mindspeed_adapter.data.options import RAW_FLAGS
from mindspeed_adapter.data.pretraining import write_pretraining_data
from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.data.rows import ReadOptions, Row, read_rows
from mindspeed_adapter.data.tokenizer import HUGGING_FACE, load_tokenizer
from mindspeed_adapter.errors import AdapterError

RECORD_VERSION = 1
INSTRUCTION_ONLY = ("map_keys", "prompt_type", "enable_thinking")


class Preparation:
    """`args` has the flags of `RAW_FLAGS`, and the tokenizer's."""

    def __init__(self, source: str, prefix: str, args: Namespace) -> None:
        self.prefix, self.args = prefix, args
        self.files, self.left_out = find_files(source, args.input_format)
        self.options = ReadOptions(args.encoding, args.delimiter, quoted=not args.no_quoting)
        self.columns = list(dict.fromkeys(args.json_keys))
        self.handler = args.handler_name or self._handler_by_columns()
        self.is_text = self.handler == TEXT_HANDLER
        self.outputs = instructions.prefixes(prefix)
        if self.is_text:
            self.outputs = [f"{prefix}_{column}_document" for column in self.columns]
            if given := [name for name in INSTRUCTION_ONLY if getattr(args, name) is not None]:
                flag = f"--{given[0].replace('_', '-')}"
                raise AdapterError(f"{flag} is for instruction data, and {source} is plain text.")

    def _handler_by_columns(self) -> str:
        args = self.args
        if args.json_keys != ["text"]:
            return TEXT_HANDLER
        with closing(read_rows(self.files, (), self.options)) as rows:
            first = next(rows, None)
        if first is None:
            raise AdapterError(f"no document to write: {self.files[0].path} has no rows.")
        return choose_handler(first, args.map_keys or {})

    def refresh(
        self, length: int | None, force: bool = False, log_interval: int | None = None
    ) -> str:
        """Write the datasets, unless they were made from the same input. Returns a report."""
        tokenizer, record = load_tokenizer(self.args), Path(f"{self.prefix}.prepared")
        with _locked(record):
            made_from = self._fingerprint(tokenizer, length)
            with suppress(OSError, ValueError, KeyError, TypeError):
                known = json.loads(record.read_bytes())
                if not force and (known["made_from"], known["files"]) == (made_from, self._sizes()):
                    return f"{self.prefix} is prepared already.\n{known['report']}"
            report = self._write(tokenizer, length, log_interval)
            # Written last, and it has each file's time, so it vouches for no other run's files.
            known = {"made_from": made_from, "files": self._sizes(), "report": report}
            record.write_text(json.dumps(known, indent=2))
            return report

    def _sizes(self) -> list[list[int]]:
        found = (os.stat(prefix + end) for prefix in self.outputs for end in (".bin", ".idx"))
        return [[each.st_size, each.st_mtime_ns] for each in found]

    def _fingerprint(self, tokenizer: Any, length: int | None) -> dict[str, Any]:
        args = self.args
        dests = [flag[2:].replace("-", "_") for flag in RAW_FLAGS if flag != "--workers"]
        dests += [
            dest for dest in vars(args) if dest.startswith("tokenizer_") and "special" in dest
        ]
        if args.tokenizer_type in HUGGING_FACE:
            inner = tokenizer._tokenizer.tokenizer
            rules = (
                inner.backend_tokenizer.to_str()
                if inner.is_fast
                else sorted(inner.get_vocab().items())
            )
            template = PROMPT_TYPES.get(args.prompt_type) or inner.chat_template
            described = repr((rules, inner.special_tokens_map, template))
        else:
            paths = filter(None, (args.tokenizer_model, args.vocab_file, args.merge_file))
            described = repr((args.tokenizer_type, tokenizer.vocab_size, *map(_digest, paths)))
        return {
            "version": RECORD_VERSION,
            "vocabulary": _vocabulary(tokenizer, args),
            "data": [_digest(file.path) for file in self.files],
            "tokenizer": hashlib.sha256(described.encode()).hexdigest(),
            "flags": {dest: getattr(args, dest) for dest in dests} | {"seq_length": length},
        }

    def _write(self, tokenizer: Any, length: int | None, log_interval: int | None) -> str:
        args = self.args
        for path in self.left_out:
            note(f"leaving out {path}: unknown extension")
        with tqdm(
            total=sum(file.path.stat().st_size for file in self.files),
            desc="preprocess",
            unit="B",
            unit_scale=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,  # A log file keeps every redraw.
        ) as bar:
            read = read_rows(
                self.files, self.columns if self.is_text else (), self.options, bar.update
            )
            rows = _logged(islice(read, args.max_samples), log_interval)
            if self.is_text:
                options = {
                    "append_eod": args.append_eod,
                    "drop_length": length,
                    "workers": args.workers,
                }
                summaries = write_pretraining_data(
                    rows, tokenizer, self.prefix, self.columns, **options
                )
                return "\n".join(map(str, summaries))
            if args.tokenizer_type not in HUGGING_FACE:
                raise AdapterError("instruction data needs --tokenizer-type PretrainedFromHF.")
            if args.append_eod:
                note("--append-eod has no effect: each answer has the template's end token")
            chat = Chat(tokenizer._tokenizer.tokenizer, args.prompt_type, args.enable_thinking)
            samples = conversations(
                rows, self.handler, args.map_keys or {}, bool(args.handler_name), note
            )
            summary = instructions.write_instruction_data(
                samples, chat, self.prefix, length, args.workers
            )
            return f"{self.prefix}_packed_*_document, by {self.handler}: {summary}"


def check_prepared(prefix: str, args: Namespace) -> None:
    """Instruction data that was prepared ahead must suit the run, as far as its record tells."""
    dests = {flag: flag[2:].replace("-", "_") for flag in RAW_FLAGS}
    given = {f: d for f, d in dests.items() if getattr(args, d) not in (False, _default(f))}
    try:
        made_from = json.loads(Path(f"{prefix}.prepared").read_bytes())["made_from"]
    except (OSError, ValueError):  # MindSpeed-LLM's has none.
        if given and not args.raw_data:
            note(f"{prefix} is prepared already, so these have no effect: {' '.join(given)}")
        return
    flags = made_from["flags"]
    checked = (name for name in (*INSTRUCTION_ONLY, "max_samples") if name in given.values())
    other = [
        f"--{name.replace('_', '-')}" for name in checked if flags[name] != getattr(args, name)
    ]
    if made_from["vocabulary"] != _vocabulary(load_tokenizer(args), args):
        other.append("tokenizer")
    if other:
        raise AdapterError(
            f"{prefix} was prepared with another {', '.join(other)}. Name the raw data instead."
        )


def _default(flag: str) -> Any:
    return RAW_FLAGS[flag][1].get("default")


def _vocabulary(tokenizer: Any, args: Namespace) -> str | None:
    if args.tokenizer_type not in HUGGING_FACE:
        return None
    tokens = sorted(tokenizer._tokenizer.tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


@contextmanager
def _locked(record: Path) -> Iterator[None]:
    lock = record.with_name(f".{record.name}.lock")
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
    except OSError as error:
        raise AdapterError(f"cannot write the dataset in {record.parent}: {error}") from error


def note(message: str) -> None:
    tqdm.write(f"preprocess: {message}", file=sys.stderr)


def _digest(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error}") from error


def _logged(rows: Iterable[Row], interval: int | None) -> Iterator[Row]:
    for count, row in enumerate(rows, start=1):
        yield row
        if interval and count % interval == 0:
            note(f"read {count:,} rows")
