"""How large one row may be. Past these, a row is refused by its place."""

from typing import Any

ROW_LENGTH = 64 << 20  # Characters. The longest novels have about 10 million.
# Characters that are tokenized at once, at some 200 bytes of memory each: a conversation, or a
# stretch of a document that has no place to cut it.
TOKENIZED_LENGTH = 4 << 20
DEPTH = 100

TOO_LONG = f"the row has over {ROW_LENGTH:,} characters. Split it, or close its quote or bracket."
TOO_DEEP = f"lists and objects are nested over {DEPTH} deep. Flatten them."


def check_value(value: Any) -> None:
    """A level at a time, so that no depth exhausts the stack."""
    level, length = [value], 0
    for _ in range(DEPTH + 1):
        length += sum(len(x) for x in level if isinstance(x, str))
        if length > ROW_LENGTH:
            raise ValueError(TOO_LONG)
        nested = [x for x in level if isinstance(x, list | dict)]
        if not nested:
            return
        level = [y for x in nested for y in (x.values() if isinstance(x, dict) else x)]
    raise ValueError(TOO_DEEP)
