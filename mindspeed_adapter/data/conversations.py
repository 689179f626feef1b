"""Rows in the Alpaca, ShareGPT and OpenAI styles, as lists of messages.

Each column is used, refused, or entered in `unused`.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mindspeed_adapter.data import turns
from mindspeed_adapter.data.rows import Row
from mindspeed_adapter.data.turns import Message, as_list, as_text, is_empty
from mindspeed_adapter.errors import AdapterError

TEXT_HANDLER = "GeneralPretrainHandler"
ALPACA, SHAREGPT = "AlpacaStyleInstructionHandler", "SharegptStyleInstructionHandler"
OPENAI = "OpenAIInstructionHandler"
# What `--map-keys` can set, and the columns that each reads by default.
SETTING = {"system": ("system", "system_prompt"), "tools": ("tools", "functions")}
KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    ALPACA: {
        "prompt": ("instruction",),
        "response": ("output",),
        "query": ("input", "context"),
        "history": ("history",),
        **SETTING,
    },
    SHAREGPT: {"messages": ("conversations",), **SETTING},
    OPENAI: {"messages": ("messages",), **SETTING},
}
REQUIRED = ("prompt", "response", "messages")
HANDLERS = (*KEYS, TEXT_HANDLER)

# Columns that change what a row means, and cannot be followed.
REFUSED_PROMPTS = {
    **dict.fromkeys(turns.MEDIA, turns.NO_MEDIA),
    **dict.fromkeys(
        ("enable_thinking", "chat_template_kwargs"), "--enable-thinking holds for all rows."
    ),
}
PAIRS = ("chosen", "rejected", "rejected_response", "rejected_messages")
REFUSED = REFUSED_PROMPTS | dict.fromkeys(
    PAIRS,
    "Train on preference pairs with --stage dpo. To tune on the chosen answers, make them the "
    "output or the last turn.",
)
VERDICTS = {"label": ("false",), "kto_tag": ("false", "0")}
ANSWERS = ("response", "output", "completion", "answer")


@dataclass
class Conversation:
    place: str
    messages: list[Message]
    tools: list[Any] | None = None


def choose_handler(first: Row, keys: dict[str, Any]) -> str:
    """The handler that the first row's columns suit. `keys` is `--map-keys`."""
    for handler, defaults in KEYS.items():
        needed = [keys.get(key, names[0]) for key, names in defaults.items() if key in REQUIRED]
        if all(find_column(first.values, name) for name in needed):
            return handler
    if not keys and find_column(first.values, "text"):
        return TEXT_HANDLER
    pairs = f" {REFUSED['chosen']}" if find_column(first.values, "chosen") else ""
    raise AdapterError(
        f"{first.place}: no column 'text'; found {list(first.values)}. Instructions need "
        "'instruction' and 'output', 'conversations', or 'messages'. A header must be the first "
        "line. Name other columns with --json-keys for text, or for instructions with --map-keys, "
        f"""such as '{{"prompt": "question", "response": "answer"}}'.{pairs}"""
    )


def conversations(
    rows: Iterable[Row], handler: str, given: dict[str, Any], unused: set[str]
) -> Iterator[Conversation]:
    """`given` is `--map-keys`. A null in it leaves a key's columns, or a column, unused."""
    known = {*KEYS[handler], *(["tags"] if handler != ALPACA else ())}
    if unknown := {key for key in given.keys() - known if given[key] is not None}:
        raise AdapterError(f"--map-keys has {sorted(unknown)}. {handler} takes {sorted(known)}.")
    tags = given.get("tags") or {}
    if unknown := tags.keys() - set(turns.TAGS):
        raise AdapterError(f"--map-keys has the tags {sorted(unknown)}. Use {list(turns.TAGS)}.")
    names = {key: (given[key],) if key in given else x for key, x in KEYS[handler].items()}
    unseen = {given[key] for key in given.keys() & names.keys() if given[key]}
    ignored = {key.casefold() for key in given.keys() - known}
    if "chosen" in given.values():
        ignored.update(PAIRS)
    found: dict[str, None] = {}
    for row in rows:
        if unseen:
            unseen = {name for name in unseen if not find_column(row.values, name)}
            found |= dict.fromkeys(row.values)
        rest = dict(row.values)
        # A column that the user has named is not another key's default as well.
        order = sorted(names, key=lambda key: key not in given)
        cells = {key: pop_cells(rest, names[key]) for key in order}
        for key in (key for key in REQUIRED if key in cells and not cells[key]):
            raise no_column(row.place, names[key][0], row.values)
        name_unused({x: rest.pop(x) for x in [*rest] if x.strip().casefold() in ignored}, unused)
        try:
            yield _conversation(row.place, cells, rest, tags, unused)
        except ValueError as error:
            raise AdapterError(f"{row.place}: {error}") from error
    if unseen:
        raise no_column("--map-keys", min(unseen), found)


def _conversation(
    place: str, cells: dict[str, list], rest: dict[str, Any], tags: dict, unused: set[str]
) -> Conversation:
    is_alpaca = "prompt" in cells
    messages = _alpaca(cells) if is_alpaca else turns.read_turns(cells["messages"][0], tags, unused)
    plain = {name.strip().casefold(): value for name, value in rest.items()}
    is_open = bool(messages) and messages[-1]["role"] != "assistant"
    refused = REFUSED | dict.fromkeys(ANSWERS * is_open, "It must be the conversation's last turn.")
    for name, words in VERDICTS.items():
        if str(plain.get(name)).strip().lower() in words:
            refused[name] = "It marks a bad answer, which would be trained. Remove such rows."
    for name, reason in refusals(plain, refused):
        escape = json.dumps({name: None})
        raise ValueError(f"the column {name}: {reason} --map-keys '{escape}' leaves it unused.")
    if turns.pop_weight(plain) == 0:
        messages = [message | {"weight": 0} for message in messages]
    name_unused({name: x for name, x in rest.items() if name.strip().casefold() in plain}, unused)
    return with_setting(place, messages, cells, unused)


def with_setting(
    place: str, messages: list[Message], cells: dict[str, list], unused: set[str]
) -> Conversation:
    """`cells` has those of `SETTING`."""
    if system := _joined(cells["system"]):
        if not messages or messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        elif messages[0]["content"] != system:
            unused.add("the system column, beside a system turn")
    tools = [tool for cell in cells["tools"] for tool in turns.read_tools(cell) or ()]
    return Conversation(place, messages, tools or None)


def refusals(values: dict[str, Any], refused: dict[str, str]) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if (reason := refused.get(name.strip().casefold())) and not is_empty(value):
            yield name, reason


def name_unused(values: dict[str, Any], unused: set[str]) -> None:
    unused.update(f"the column {name!r}" for name in values if name)


def unused_report(unused: set[str]) -> str:
    names = sorted(unused)
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"Not used: {', '.join(names[:20])}{more}." if names else ""


def find_column(values: dict[str, Any], name: str | None) -> str | None:
    """Headers are typed by hand, so `Output` serves for `output`."""
    if not name or name in values:
        return name or None
    return next((c for c in values if c.strip().casefold() == name.casefold()), None)


def pop_cells(values: dict[str, Any], names: Iterable[str | None]) -> list:
    return [values.pop(column) for name in names if (column := find_column(values, name))]


def no_column(place: str, name: Any, found: Iterable[str]) -> AdapterError:
    return AdapterError(f"{place}: no column {name!r}; found {list(found)}. Set it in --map-keys.")


def _joined(cells: list) -> str:
    return "\n".join(text for text in map(as_text, cells) if text.strip())


def _alpaca(cells: dict[str, list]) -> list[Message]:
    pairs = [pair for cell in cells["history"] for pair in as_list(cell, "history")]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("history must be a list of [question, answer] pairs.")
    last = _joined(cells["prompt"] + cells["query"]), _joined(cells["response"])
    return [
        {"role": role, "content": as_text(text)}
        for pair in ((*pairs, last) if all(last) else ())
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
