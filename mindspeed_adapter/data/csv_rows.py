"""Rows from CSV and TSV. Every value stays the text that was written."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from mindspeed_adapter.data.limits import ROW_LENGTH, TOO_LONG
from mindspeed_adapter.errors import AdapterError

DELIMITERS = ",\t;|"


def csv_rows(
    lines: Iterator[str], name: str, columns: Sequence[str], delimiters: str, quoted: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's place and fields, split at whichever of `delimiters` the header uses."""
    csv.field_size_limit(ROW_LENGTH)  # The default, 128 KiB, is less than a book.
    above = 0
    for first in lines:
        if re.fullmatch(r"sep=.\n", first):  # Excel's way to declare the delimiter.
            delimiters = first[4]
        elif first.strip(f' \n"{delimiters}'):
            break
        above += 1
    else:
        return

    delimiter = max(delimiters, key=lambda candidate: _fit(first, candidate, columns))
    spanned: list[str] = []  # The lines of the row that is being read.

    def remembered(line: str) -> str:
        spanned.append(line)
        return line

    reader = csv.reader(
        map(remembered, chain([first], lines)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # Leading spaces belong to the text, unless the header is typed as `id, text`.
        skipinitialspace=f"{delimiter} " in first,
        strict=True,
    )
    place = f"{name}, line {above + 1}"
    try:
        header = _column_names(next(reader), columns)
        _check_header(header, columns, place)
        place = f"{name}, line {above + reader.line_num + 1}"
        spanned.clear()
        for fields in reader:
            if delimiters[0] == delimiter == "\t":
                _check_one_row(spanned, len(header), place)
            spanned.clear()
            if any(field.strip() for field in fields):
                if len(fields) < len(header) or any(fields[len(header) :]):
                    raise AdapterError(
                        f"{place}: {len(fields)} fields, but the header has {len(header)}. Quote "
                        f"text that holds {delimiter!r} or a line break, or pass --delimiter."
                    )
                yield place, dict(zip(header, fields, strict=False))
            place = f"{name}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise AdapterError(f"{place}: {TOO_LONG}") from error
        raise AdapterError(
            f"{place}: broken quoting ({error}). Close the quote and double those inside it, or "
            "pass --no-quoting if quotes in this file are ordinary text."
        ) from error


def _check_one_row(lines: list[str], width: int, place: str) -> None:
    """Most programs write TSV with no quoting, and then a quote may open by chance."""
    filled = [line for line in lines if line.strip()]
    if len(filled) > 1 and all(line.count("\t") == width - 1 for line in filled):
        raise AdapterError(
            f"{place}: a quote joins {len(filled)} lines, each of which could be a row. If they "
            "are rows, pass --no-quoting. If they are one, pass --input-format csv alone."
        )


def _fit(header: str, delimiter: str, columns: Sequence[str]) -> tuple[int, int]:
    # Only the header is looked at: prose is full of commas and semicolons.
    fields = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
    return len(set(_column_names(fields, columns)) & set(columns)), len(fields)


def _column_names(fields: list[str], columns: Sequence[str]) -> list[str]:
    """Headers are typed by hand, so ` Text` serves for `text` unless that is there too."""
    names = [field.strip() for field in fields]
    absent = {column.casefold(): column for column in columns if column not in names}
    return [name if name in columns else absent.get(name.casefold(), name) for name in names]


def _check_header(header: list[str], columns: Sequence[str], place: str) -> None:
    for column in columns or filter(None, header):
        if column not in header:
            raise AdapterError(
                f"{place}: no column {column!r}; found {header}. The first line must be the "
                "header. Choose a column with --json-keys, or a separator with --delimiter."
            )
        if header.count(column) > 1:
            raise AdapterError(f"{place}: several columns are named {column!r}. Rename the others.")
