"""Rows from JSON Lines, a JSON array, or a series of indented objects."""

import json
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from mindspeed_adapter.errors import AdapterError


def json_rows(text: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each row's place and value. The content decides: `.json` often holds JSON Lines."""
    start = text.tell()
    head = text.read(4096).lstrip()
    text.seek(start)
    if head.startswith("["):
        return _values(text, name, prefix="item")
    if re.match(r"\{\s*\n", head):
        return _values(text, name, prefix="")
    return _lines(text, name)


def _lines(text: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text, start=1):
        # Files joined with `cat` keep their byte-order marks.
        if line := line.removeprefix("\ufeff").rstrip():
            place = f"{name}, line {number}"
            try:
                yield place, json.loads(line)
            except json.JSONDecodeError as error:
                raise AdapterError(
                    f"{place}: not valid JSON ({error.msg}: character {error.colno}). Each line "
                    "must hold one whole object."
                ) from error


def _values(text: TextIO, name: str, prefix: str) -> Iterator[tuple[str, Any]]:
    utf8 = SimpleNamespace(read=lambda size: text.read(size).encode())
    number = 0
    try:
        for number, value in enumerate(ijson.items(utf8, prefix, multiple_values=True), start=1):
            yield f"{name}, row {number}", value
    except ijson.JSONError as error:
        # The parser quotes the text around the error, as bytes if that cuts a character in two.
        detail = error.args[0]
        detail = detail.decode(errors="replace") if isinstance(detail, bytes) else detail
        raise AdapterError(f"{name}, row {number + 1}: not valid JSON: {detail}") from error
    except UnicodeDecodeError as error:
        if not re.match(rb"\xed[\xa0-\xbf][\x80-\xbf]", error.object[error.start :]):
            raise  # The file's encoding is at fault, not one of its \u escapes.
        raise AdapterError(f"{name}, row {number + 1}: half of a surrogate pair.") from error
