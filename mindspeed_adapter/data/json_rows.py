"""Rows from JSON Lines, a JSON array, or a series of indented objects, all by one decoder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TextIO

from mindspeed_adapter.data import limits
from mindspeed_adapter.errors import AdapterError

BLOCK = 1 << 16
CONTENT = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` keep their byte-order marks.


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
        if found[key] is not value and found[key] != value:
            raise ValueError(f"the key {key!r:.60} has two values. Keep one.")
    return found


DECODER = json.JSONDecoder(object_pairs_hook=_object)


@contextmanager
def _decoding(place: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        message = f"not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}).{remedy}"
        raise AdapterError(f"{place}: {message}") from error
    except RecursionError:
        raise AdapterError(f"{place}: {limits.TOO_DEEP}") from None
    except UnicodeError:
        raise
    except ValueError as error:
        is_number = "integer string conversion" in str(error)
        cause = "a number has thousands of digits. Quote it." if is_number else error
        raise AdapterError(f"{place}: {cause}") from error


def decode_cell(value: Any, what: str) -> Any:
    """A table's cell holds structure as JSON text."""
    if not isinstance(value, str) or not value.strip():
        return value
    try:
        with _decoding(what):
            limits.check_value(value := DECODER.decode(value))
    except AdapterError as error:  # The caller knows the row.
        raise ValueError(str(error).replace(": not valid", " is not valid", 1)) from error
    return value


def json_rows(text: TextIO, lines: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Yield each row's place and value. The content decides: `.json` often holds JSON Lines."""
    start = text.tell()
    head = text.read(4096).lstrip()
    text.seek(start)
    if head.startswith("[") or re.match(r"\{\s*\n", head):
        return _values(_Stream(text), name)
    return _lines(lines, name)


def _lines(lines: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=1):
        if line := line.removeprefix("\ufeff").rstrip():
            place = f"{name}, line {number}"
            with _decoding(place, " Each line must hold one whole object."):
                value = DECODER.decode(line)
            yield place, value


class _Stream:
    def __init__(self, text: TextIO) -> None:
        self.text, self.held, self.at = text, "", 0

    def _read(self) -> bool:
        """It doubles what is held, so a long row is decoded only a few times."""
        rest = self.held[self.at :]
        if len(rest) > limits.ROW_LENGTH:
            raise ValueError(limits.TOO_LONG)
        self.held, self.at = rest + self.text.read(max(BLOCK, len(rest))), 0
        return len(self.held) > len(rest)

    def peek(self) -> str:
        """The next character after white space, or nothing at the file's end."""
        while not (found := CONTENT.search(self.held, self.at)):
            self.at = len(self.held)
            if not self._read():
                return ""
        self.at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self.at += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.at = DECODER.raw_decode(self.held, self.at)
                return value
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self.held) - 16 or error.msg.startswith("Unterminated")
                if not (is_cut and self._read()):
                    raise


def _values(stream: _Stream, name: str) -> Iterator[tuple[str, Any]]:
    is_in_array = False
    for number in count(1):
        with _decoding(place := f"{name}, row {number}"):
            if is_in_array and not stream.take(","):
                if not stream.take("]"):
                    raise json.JSONDecodeError("Expecting ',' or ']'", stream.held, stream.at)
                is_in_array = False
            while not is_in_array and stream.take("["):
                is_in_array = not stream.take("]")
            if not is_in_array and not stream.peek():
                return
            value = stream.value()
        yield place, value
