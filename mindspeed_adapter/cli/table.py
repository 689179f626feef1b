"""Rows as a table that reads well in a terminal and in the docs."""

from typing import Any


def markdown_table(rows: list[dict[str, Any]], align: bool = True) -> str:
    """The columns are the rows' keys. With `align`, all but the last are padded to one width."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[str(row.get(name, "")).replace("|", "\\|") for name in names] for row in rows]
    widths = [max(map(len, column)) if align else 3 for column in zip(names, *cells, strict=True)]
    widths[-1] = len(names[-1])
    lines = [names, ["-" * width for width in widths], *cells]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
