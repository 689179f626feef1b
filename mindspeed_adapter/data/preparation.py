"""Preparing raw data, unless that has been done already."""

from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from typing import Any

from mindspeed_adapter.data import instructions, pairs, record
from mindspeed_adapter.data.chat import Chat
from mindspeed_adapter.data.conversations import (
    TEXT_HANDLER,
    choose_handler,
    conversations,
    name_unused,
    unused_report,
)
from mindspeed_adapter.data.disk import locked
from mindspeed_adapter.data.files import find_files
from mindspeed_adapter.data.pretraining import write_pretraining_data
from mindspeed_adapter.data.progress import logged, progress_bar
from mindspeed_adapter.data.record import INSTRUCTION_ONLY
from mindspeed_adapter.data.rows import ReadOptions, Row, read_rows
from mindspeed_adapter.data.tokenizer import HUGGING_FACE, load_tokenizer, unwrapped
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import flag_of, logger

# It rises when the same instructions give other samples, so that they are prepared again.
READING = 2


class Preparation:
    """`args` has the flags of `RAW_FLAGS`, and the tokenizer's."""

    def __init__(self, source: str, prefix: str, args: Namespace) -> None:
        self.prefix, self.args = prefix, args
        self.unused: set[str] = set()
        self.files, self.left_out = find_files(source, args.input_format)
        self.options = ReadOptions(args.encoding, args.delimiter, quoted=not args.no_quoting)
        self.columns = list(dict.fromkeys(args.json_keys))
        self.handler = args.handler_name or self._handler_by_columns()
        self.is_text = self.handler == TEXT_HANDLER
        self.is_paired = self.handler in pairs.HANDLERS
        self.outputs = instructions.prefixes(prefix, self.is_paired)
        if self.is_text:
            self.outputs = [f"{prefix}_{column}_document" for column in self.columns]
            if given := [name for name in INSTRUCTION_ONLY if getattr(args, name) is not None]:
                flag = flag_of(given[0])
                raise AdapterError(f"{flag} is for instruction data, and {source} is plain text.")

    def _handler_by_columns(self) -> str:
        args = self.args
        if args.json_keys != ["text"]:
            return TEXT_HANDLER
        with closing(read_rows(self.files, (), self.options)) as rows:
            first = next(rows, None)
        if first is None:
            raise AdapterError(f"no document to write: {self.files[0].path} has no rows.")
        keys, stage = args.map_keys or {}, getattr(args, "stage", None)
        if stage != "sft" and (handler := pairs.choose_handler(first, keys)):
            return handler
        return pairs.HANDLERS[0] if stage == "dpo" else choose_handler(first, keys)

    def refresh(
        self, length: int | None, force: bool = False, log_interval: int | None = None
    ) -> str:
        """Write the datasets, unless they were made from the same input. Returns a report."""
        tokenizer, path = load_tokenizer(self.args), record.path_of(self.prefix)
        with locked(path.with_name(f".{path.name}.lock")):
            made_from = record.fingerprint(
                [f.path for f in self.files], tokenizer, self.args, length
            ) | ({} if self.is_text else {"reading": READING})
            if not force and (report := record.report_if_current(path, made_from, self.outputs)):
                return f"{self.prefix} is prepared already.\n{report}"
            report = self._write(tokenizer, length, log_interval)
            record.write(path, made_from, self.outputs, report)
            return report

    def _write(self, tokenizer: Any, length: int | None, log_interval: int | None) -> str:
        for path in self.left_out:
            logger.warning(f"leaving out {path}: unknown extension")
        columns = self.columns if self.is_text else ()
        write = self._write_text if self.is_text else self._write_instructions
        with progress_bar(self.files) as bar:
            rows = read_rows(self.files, columns, self.options, bar.update)
            report = write(
                logged(islice(rows, self.args.max_samples), log_interval), tokenizer, length
            )
        return f"{unused_report(self.unused)}\n{report}".lstrip()

    def _text_columns(self, row: Row) -> Row:
        rest = dict(row.values)
        wanted = {column: rest.pop(column) for column in self.columns}
        name_unused(rest, self.unused)
        return Row(row.place, wanted)

    def _write_text(self, rows: Iterable[Row], tokenizer: Any, length: int | None) -> str:
        summaries = write_pretraining_data(
            map(self._text_columns, rows),
            tokenizer,
            self.prefix,
            self.columns,
            append_eod=self.args.append_eod,
            drop_length=length,
            workers=self.args.workers,
        )
        return "\n".join(map(str, summaries))

    def _write_instructions(self, rows: Iterable[Row], tokenizer: Any, length: int | None) -> str:
        args = self.args
        if args.tokenizer_type not in HUGGING_FACE:
            raise AdapterError("instruction data needs --tokenizer-type PretrainedFromHF.")
        if args.append_eod:
            logger.warning("--append-eod has no effect: each answer has the template's end token")
        chat = Chat(unwrapped(tokenizer), args.prompt_type, args.enable_thinking)
        keys = args.map_keys or {}
        if self.is_paired:
            samples = pairs.pairs(rows, keys, self.unused)
        else:
            samples = conversations(rows, self.handler, keys, self.unused)
        summary = instructions.write_instruction_data(
            samples, chat, self.outputs, length, args.workers, self.unused
        )
        return f"{self.prefix}_packed_*_document, by {self.handler}: {summary}"
