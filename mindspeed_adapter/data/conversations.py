"""Rows in the Alpaca, ShareGPT and OpenAI styles, as lists of messages."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mindspeed_adapter.data.rows import Row
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger

TEXT_HANDLER = "GeneralPretrainHandler"
ALPACA, SHAREGPT = "AlpacaStyleInstructionHandler", "SharegptStyleInstructionHandler"
OPENAI = "OpenAIInstructionHandler"
# What `--map-keys` can set, and each one's default. The first ones are required.
TURNS = {"system": "system", "tools": "tools"}
KEYS: dict[str, dict[str, str]] = {
    ALPACA: {
        "prompt": "instruction",
        "response": "output",
        "query": "input",
        "history": "history",
        "system": "system",
    },
    SHAREGPT: {"messages": "conversations", **TURNS},
    OPENAI: {"messages": "messages", **TURNS},
}
REQUIRED = ("prompt", "response", "messages")
HANDLERS = (*KEYS, TEXT_HANDLER)
# ShareGPT's names for the roles, under the tag that renames each.
TAGS = {
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant"),
    "system_tag": ("system", "system"),
    "observation_tag": ("observation", "tool"),
    "function_tag": ("function_call", "function_call"),
}
PASSED_ON = ("name", "tool_call_id", "reasoning_content", "weight")


@dataclass
class Conversation:
    place: str
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


def choose_handler(first: Row, keys: dict[str, Any]) -> str:
    """The handler that the first row's columns suit. `keys` is `--map-keys`."""
    for handler, defaults in KEYS.items():
        needed = [keys.get(key, name) for key, name in defaults.items() if key in REQUIRED]
        if all(_column(first.values, name) for name in needed):
            return handler
    if not keys and _column(first.values, "text"):
        return TEXT_HANDLER
    raise AdapterError(
        f"{first.place}: no column 'text'; found {list(first.values)}. Instructions need "
        "'instruction' and 'output', 'conversations', or 'messages'. A header must be the first "
        "line. Name other columns with --json-keys for text, or for instructions with --map-keys, "
        """such as '{"prompt": "question", "response": "answer"}'."""
    )


def conversations(
    rows: Iterable[Row], handler: str, given: dict[str, Any], is_named: bool, note: Callable
) -> Iterator[Conversation]:
    """`given` is `--map-keys`. `is_named` tells that the user chose the handler."""
    known = {*KEYS[handler], *(["tags"] if handler != ALPACA else ())}
    if unknown := given.keys() - known:
        raise AdapterError(f"--map-keys has {sorted(unknown)}. {handler} takes {sorted(known)}.")
    names = {key: given.get(key, default) for key, default in KEYS[handler].items()}
    # As in MindSpeed-LLM, whose scripts name the handler.
    unread = {"history", "system"} - given.keys() if is_named and handler == ALPACA else set()
    unseen = {names[key] for key in given.keys() & names.keys() if names[key]}
    found: dict[str, None] = {}
    noted = set()
    for row in rows:
        cells = {}
        for key, name in names.items():
            column = _column(row.values, name)
            if column is None and key in REQUIRED:
                raise _no_column(row.place, name, row.values)
            unseen.discard(column and name)
            cells[key] = row.values[column] if column else None
        for key in unread:
            if cells.pop(key) and key not in noted:
                noted.add(key)
                logger.warning(
                    f"""the column {key} is not read. --map-keys '{{"{key}": "{key}"}}' reads it."""
                )
        found |= dict.fromkeys(row.values) if unseen else {}
        try:
            turns = _alpaca(cells) if handler == ALPACA else _turns(cells, given.get("tags") or {})
            has_system = turns and turns[0]["role"] == "system"
            if not has_system and (system := _text(cells.get("system"))).strip():
                turns.insert(0, {"role": "system", "content": system})
            yield Conversation(row.place, turns, _list(cells.get("tools"), "tools") or None)
        except ValueError as error:
            raise AdapterError(f"{row.place}: {error}") from error
    if unseen:
        raise _no_column("--map-keys", min(unseen), found)


def _no_column(place: str, name: Any, found: Iterable[str]) -> AdapterError:
    return AdapterError(f"{place}: no column {name!r}; found {list(found)}. Set it in --map-keys.")


def _column(values: dict[str, Any], name: str | None) -> str | None:
    """Headers are typed by hand, so `Output` serves for `output`."""
    if not name or name in values:
        return name or None
    return next((c for c in values if c.strip().casefold() == name.casefold()), None)


def _text(value: Any) -> str:
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
        return "".join(_text(part["text"]) for part in value)  # OpenAI's parts.
    if not isinstance(value, str):
        # 1.10 and 1.1 are one number, so what was typed is lost.
        raise ValueError(f"expected text, not {type(value).__name__} {value!r:.60}. Quote it.")
    return value


def _decoded(value: Any, what: str) -> Any:
    """A table's cell holds structure as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} is not valid JSON ({error.msg}): {value!r:.60}") from error


def _list(value: Any, what: str) -> list:
    value = _decoded(value, what)
    if isinstance(value, list) or value is None or not str(value).strip():
        return value if isinstance(value, list) else []
    raise ValueError(f"{what} must be a list, not {value!r:.60}")


def _alpaca(cells: dict[str, Any]) -> list[dict[str, Any]]:
    pairs = list(_list(cells.get("history"), "history"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("history must be a list of [question, answer] pairs.")
    question = "\n".join(t for key in ("prompt", "query") if (t := _text(cells[key])).strip())
    if not question or not _text(cells["response"]).strip():
        return []
    return [
        {"role": role, "content": _text(text)}
        for pair in (*pairs, (question, cells["response"]))
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _turns(cells: dict[str, Any], tags: dict[str, str]) -> list[dict[str, Any]]:
    roles = {role: role for _, role in TAGS.values()}
    roles |= {tags.get(tag, usual): role for tag, (usual, role) in TAGS.items()}
    messages = []
    for number, turn in enumerate(_list(cells["messages"], "the conversation"), start=1):
        if not isinstance(turn, dict):
            raise ValueError(f"turn {number} must be an object, not {turn!r:.60}")
        who, what = ("from", "value") if turn.get("from") else ("role", "content")
        who, what = tags.get("role_tag", who), tags.get("content_tag", what)
        if str(turn.get(who)) not in roles or not (what in turn or turn.get("tool_calls")):
            raise ValueError(
                f"turn {number} needs {who!r}, one of {sorted(roles)}, and {what!r}. It is "
                f"{turn!r:.80}. Other names go in the tags of --map-keys."
            )
        message = {key: turn[key] for key in PASSED_ON if turn.get(key) is not None}
        role, calls = roles[turn[who]], _list(turn.get("tool_calls"), "tool_calls")
        if role == "function_call":
            calls = _decoded(turn[what], f"turn {number}")
            message |= {"role": "assistant", "content": ""}
        else:
            message |= {"role": role, "content": _text(turn.get(what))}
        if calls:
            message["tool_calls"] = [_call(x) for x in (calls if type(calls) is list else [calls])]
        messages.append(message)
    return messages


def _call(call: Any) -> dict[str, Any]:
    """Chat templates take a call's arguments as an object, where OpenAI's files have JSON text."""
    function = call.get("function") or call if isinstance(call, dict) else {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a name: {call!r:.60}")
    arguments = _decoded(function.get("arguments"), "a tool call's arguments") or {}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
