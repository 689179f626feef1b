"""Preference pairs, each as two conversations. The turns that they share are not trained."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import batched, chain
from typing import Any

from mindspeed_adapter.data import turns
from mindspeed_adapter.data.conversations import (
    ALPACA,
    OPENAI,
    Conversation,
    conversations,
    find_column,
    no_column,
)
from mindspeed_adapter.data.rows import Row
from mindspeed_adapter.errors import AdapterError

HANDLERS = ("AlpacaStylePairwiseHandler", "SharegptStylePairwiseHandler")
# What `--map-keys` can set, and the columns that each reads by default, the first that is there.
COLUMNS = {
    "messages": ("conversations", "messages"),
    "prompt": ("instruction", "prompt", "question"),
    "chosen": ("chosen", "response", "output"),
    "rejected": ("rejected", "rejected_response"),
}


def _column(row: Row, key: str, given: dict[str, Any]) -> str | None:
    names = (given[key],) if key in given else COLUMNS[key]
    return next(filter(None, (find_column(row.values, name) for name in names)), None)


def choose_handler(first: Row, given: dict[str, Any]) -> str | None:
    """None if the row is no pair, or if `--map-keys` takes one answer of it."""
    if "response" in given or not _column(first, "rejected", given):
        return None
    return HANDLERS[bool(_column(first, "messages", given))]


def pairs(rows: Iterable[Row], given: dict[str, Any], unused: set[str]) -> Iterator[Conversation]:
    """Chosen and rejected take turns."""
    sides = (side for row in rows for side in _sides(row, given))
    if (first := next(sides, None)) is None:
        return
    keys = {key: name for key, name in given.items() if key not in COLUMNS}
    handler = OPENAI if "messages" in first.values else ALPACA
    for pair in batched(conversations(chain([first], sides), handler, keys, unused), 2):
        chosen, rejected = (sample.messages for sample in pair)
        ends = range(max(min(len(chosen), len(rejected)) - 1, 0))
        shared = next((n for n in ends if chosen[n] != rejected[n]), len(ends))
        # A conversation may end in the chosen answer, beside a column that repeats it.
        is_repeated = shared and chosen[shared - 1] in (chosen[shared], rejected[shared])
        prompt = [message | {"weight": 0} for message in chosen[: shared - bool(is_repeated)]]
        for sample in pair:
            yield replace(sample, messages=prompt + sample.messages[shared:])


def _sides(row: Row, given: dict[str, Any]) -> Iterator[Row]:
    rest = dict(row.values)
    found = {key: rest.pop(name) for key in COLUMNS if (name := _column(row, key, given))}
    # ms-swift leaves the chosen answer in the conversation.
    needed = ["rejected", *["chosen"] * ("messages" not in found)]
    if missing := [key for key in needed if key not in found]:
        raise no_column(row.place, given.get(missing[0], missing[0]), row.values)
    tags = given.get("tags") or {}
    found = {key: _decoded(value, tags) for key, value in found.items()}
    has_turns = any(isinstance(value, list | dict) for value in found.values())
    if not has_turns and "messages" not in found:
        if "prompt" not in found:
            raise no_column(row.place, given.get("prompt", "instruction"), row.values)
        for side in ("chosen", "rejected"):
            yield Row(row.place, rest | {"instruction": found["prompt"], "output": found[side]})
        return
    try:
        if "messages" in found:
            prompt = turns.as_list(found["messages"], "the conversation")
        else:
            prompt = _turns(found.get("prompt") or [], "user", tags)
        if "chosen" not in found:
            prompt, found["chosen"] = prompt[:-1], prompt[-1:]
        for side in ("chosen", "rejected"):
            answer = _turns(found[side], "assistant", tags)
            # As in UltraFeedback, an answer may be the whole conversation.
            openers = (*turns.ROLES["user_tag"], *turns.ROLES["system_tag"])
            openers += tuple(
                tags[tag].casefold() for tag in ("user_tag", "system_tag") if tag in tags
            )
            is_whole = bool(answer) and _role(answer[0], tags) in openers
            yield Row(row.place, rest | {"messages": answer if is_whole else prompt + answer})
    except ValueError as error:
        raise AdapterError(f"{row.place}: {error}") from error


def _role(turn: Any, tags: dict[str, str]) -> str:
    keys = (tags.get("role_tag"), "from", "role") if isinstance(turn, dict) else ()
    return next((str(turn[key]).strip().casefold() for key in keys if turn.get(key)), "")


def _decoded(value: Any, tags: dict[str, str]) -> Any:
    """Turns in a CSV cell are JSON. Any other JSON is the text of an answer."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            found = turns.decode_cell(value, "a turn")
            if found and all(
                _role(x, tags) for x in (found if isinstance(found, list) else [found])
            ):
                return found
    return value


def _turns(value: Any, role: str, tags: dict[str, str]) -> list:
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    return [{tags.get("role_tag", "role"): role, tags.get("content_tag", "content"): value}]
