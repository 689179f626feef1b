"""One stream of rows from files of any supported format."""

import gzip
import io
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet

from mindspeed_adapter.data import limits
from mindspeed_adapter.data.csv_rows import DELIMITERS, csv_rows
from mindspeed_adapter.data.files import InputFile, is_gzip
from mindspeed_adapter.data.json_rows import json_rows
from mindspeed_adapter.errors import AdapterError

ENCODING_REMEDY = "Name its encoding with --encoding, such as utf-16, gb18030 or cp1252."


class Row(NamedTuple):
    place: str  # Such as "corpus.jsonl, line 7", for messages.
    values: dict[str, Any]


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    delimiter: str | None = None
    quoted: bool = True


def read_rows(
    files: Iterable[InputFile],
    columns: Sequence[str],
    options: ReadOptions,
    on_progress: Callable[[int], object] = lambda size: None,
) -> Generator[Row]:
    """Stream the rows of `files`, each of which must have `columns`.

    With no `columns`, rows hold whatever the file has. `on_progress` is told of each further
    stretch of bytes read.
    """
    for file in files:
        try:
            with file.path.open("rb") as raw:
                done = 0
                binary: Any = gzip.open(raw) if is_gzip(file.path) else raw  # noqa: SIM115
                for place, values in _parse(binary, file, columns, options):
                    yield _checked_row(place, values, columns)
                    if (position := raw.tell()) > done:
                        on_progress(position - done)
                        done = position
            on_progress(file.path.stat().st_size - done)
        except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
            raise AdapterError(f"cannot read {file.path} as {file.format}: {error}") from error


def _parse(
    binary: IO[bytes], file: InputFile, columns: Sequence[str], options: ReadOptions
) -> Iterator[tuple[str, Any]]:
    name = str(file.path)
    if file.format == "parquet":
        yield from _parquet_rows(binary, name, columns)
        return

    # Universal newlines apply inside quoted fields too, so that CRLF changes no token.
    encoding = "utf-8-sig" if options.encoding == "utf-8" else options.encoding
    with io.TextIOWrapper(binary, encoding=encoding) as text:
        lines = _lines(text, name)
        try:
            if file.format == "json":
                yield from json_rows(text, lines, name)
            elif file.format == "text":
                yield from _text_rows(lines, name)
            else:
                usual = "\t" if file.format == "tsv" else ","
                delimiters = options.delimiter or usual + DELIMITERS
                yield from csv_rows(lines, name, columns, delimiters, options.quoted)
        except UnicodeError as error:
            line = _line_of(error, binary)
            raise AdapterError(
                f"{name}, line {line}: not {options.encoding} text. {ENCODING_REMEDY}"
            ) from error


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limits.ROW_LENGTH + 1), ""), start=1):
        if len(line) > limits.ROW_LENGTH:
            raise AdapterError(f"{name}, line {number}: {limits.TOO_LONG}")
        yield line


def _line_of(error: UnicodeError, binary: IO[bytes]) -> int:
    """Find the line of a bad byte. The decoder works ahead of the rows, a block at a time."""
    if not isinstance(error, UnicodeDecodeError):
        return 1
    remaining = binary.tell() - len(error.object) + error.start
    binary.seek(0)
    line = 1
    while remaining > 0 and (block := binary.read(min(remaining, 2**20))):
        line += block.count(b"\n")
        remaining -= len(block)
    return line


def _text_rows(lines: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=1):
        line = line.removeprefix("\ufeff").rstrip(" \t\n")
        if number == 1 and "\0" in line:  # As UTF-16 has, which is often valid UTF-8 too.
            raise AdapterError(f"{name} starts with NUL characters. {ENCODING_REMEDY}")
        if line.strip():
            yield f"{name}, line {number}", {"text": line}


def _parquet_rows(
    binary: IO[bytes], name: str, columns: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    # Without these two settings a whole row group, often the whole file, is read at once.
    table = pyarrow.parquet.ParquetFile(binary, buffer_size=2**20, pre_buffer=False)
    _require(columns, table.schema_arrow.names, name)
    unread = dict.fromkeys(table.schema_arrow.names)  # So that they can be named as unused.
    batches = table.iter_batches(256, columns=list(columns) or None, use_threads=False)
    for number, values in enumerate((row for b in batches for row in b.to_pylist()), start=1):
        yield f"{name}, row {number}", unread | {k: _without_nulls(x) for k, x in values.items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return [_without_nulls(x) for x in value] if isinstance(value, list) else value


def _checked_row(place: str, values: Any, columns: Sequence[str]) -> Row:
    if not isinstance(values, dict):
        raise AdapterError(f'{place}: expected an object like {{"text": ...}}, not {values!r:.60}.')
    try:
        limits.check_value(values)
    except ValueError as error:
        raise AdapterError(f"{place}: {error}") from error
    _require(columns, values, place)
    return Row(place, values)


def _require(columns: Sequence[str], found: Iterable[str], place: str) -> None:
    for column in columns:
        if column not in found:
            raise AdapterError(
                f"{place}: no column {column!r}; found {list(found)}. Choose one with --json-keys."
            )
