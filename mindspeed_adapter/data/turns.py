"""A conversation's turns, in the spellings of OpenAI, ShareGPT, ms-swift and LLaMA-Factory.

Each key of a turn is used, refused, or entered in `unused`. Errors are ValueErrors, to which the
caller adds the row.
"""

from typing import Any

from mindspeed_adapter.data.json_rows import decode_cell

Message = dict[str, Any]
CALL = "function_call"
# Each role's names, under the tag of `--map-keys` that adds one.
ROLES = {
    "user_tag": ("user", "human"),
    "assistant_tag": ("assistant", "gpt", "chatgpt", "bard", "bing", "model"),
    "system_tag": ("system", "developer"),
    "observation_tag": (
        *("tool", "observation", "tool_response"),
        *("function", "function_response", "ipython"),
    ),
    "function_tag": (CALL, "tool_call"),
}
TAGS = (*ROLES, "role_tag", "content_tag")
REASONING = ("reasoning_content", "reasoning", "thinking")
# The ways to say whether something is trained.
WEIGHTS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("sample_weight", "train", "trainable", "training"),
)
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")
NO_MEDIA = "Only text is trained, so a placeholder such as <image> would stand for nothing."


def is_empty(value: Any) -> bool:
    """As an empty cell is, in any format."""
    return value in (None, [], {}) or (isinstance(value, str) and value.strip() in ("", "[]"))


def as_text(value: Any) -> str:
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if not isinstance(value, str):
        # 1.10 and 1.1 are one number, so what was typed is lost.
        raise ValueError(f"expected text, not {type(value).__name__} {value!r:.60}. Quote it.")
    return value


def as_list(value: Any, what: str) -> list:
    if is_empty(value := decode_cell(value, what)):
        return []
    if not isinstance(value, list):
        raise ValueError(f"{what} must be a list, not {value!r:.60}")
    return value


def pop_weight(entries: dict[str, Any]) -> int | None:
    """0 or 1, if a row or a turn says whether it is trained."""
    found = set()
    for key in WEIGHTS:
        if not is_empty(value := entries.pop(key, None)):
            word = str(value).strip().lower().removesuffix(".0")
            if word not in ("0", "1", "false", "true"):
                raise ValueError(
                    f"{key} is {value!r:.60}. An answer is trained or not, so give 1 or 0."
                )
            found.add(int(word in ("1", "true")))
    if len(found) > 1:
        raise ValueError("one key says that it is trained, and another that it is not. Keep one.")
    return min(found, default=None)


def read_turns(value: Any, tags: dict[str, str], unused: set[str]) -> list[Message]:
    """As messages for a chat template. One with a `weight` of 0 is not trained."""
    roles = {name: names[0] for names in ROLES.values() for name in names}
    roles |= {str(tags[tag]).casefold(): ROLES[tag][0] for tag in ROLES.keys() & tags.keys()}
    messages: list[Message] = []
    for number, turn in enumerate(as_list(value, "the conversation"), start=1):
        if not isinstance(turn, dict):
            raise ValueError(f"turn {number} must be an object, not {turn!r:.60}")
        who = tags.get("role_tag", "from" if turn.get("from") else "role")
        what = tags.get("content_tag", "content" if turn.get("value") is None else "value")
        role = roles.get(str(turn.get(who)).strip().casefold())
        if not role or not turn.keys() & {what, "value", "tool_calls", CALL, "refusal"}:
            raise ValueError(
                f"turn {number} needs {who!r}, one of {sorted(roles)}, and {what!r}. It is "
                f"{turn!r:.80}. Other names go in the tags of --map-keys."
            )
        rest = {key: x for key, x in turn.items() if key != who}
        try:
            _append(messages, _message(role, rest.pop(what, None), rest, unused))
        except ValueError as error:
            raise ValueError(f"turn {number}: {error}") from error
    return _in_order_of_calls(messages)


def _message(role: str, content: Any, rest: dict[str, Any], unused: set[str]) -> Message:
    texts: list[str] = []
    thoughts = [as_text(rest.pop(key, None)) for key in REASONING]
    calls = [*as_list(rest.pop("tool_calls", None), "tool_calls"), *_calls(rest.pop(CALL, None))]
    if role == CALL:
        role, content, calls = "assistant", None, calls + _calls(content)
    for part in content if isinstance(content, list) else [{"text": content}]:
        kind, value = _part(part, unused)
        if kind == "tool_call":
            calls += _calls(value)
        else:
            (texts if kind == "text" else thoughts).append(as_text(value))
    message: Message = {"role": role, "content": "".join(texts) or as_text(rest.pop("refusal", ""))}
    if thought := "".join(dict.fromkeys(thoughts)):
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = [_call(each) for each in calls]
    weight = pop_weight(rest)
    if role != "assistant" and (thought or calls or weight):
        raise ValueError(f"only an answer is trained, reasons or calls tools, and it is {role}'s.")
    if role == "assistant" and weight == 0:
        message["weight"] = 0
    for key in ("name", "tool_call_id"):
        if not is_empty(value := rest.pop(key, None)):
            message[key] = value
    _leave(rest, unused)
    return message


def _part(part: Any, unused: set[str]) -> tuple[str, Any]:
    """One of a content's parts: `text`, `reasoning` or `tool_call`, and its value."""
    rest = dict(part) if isinstance(part, dict) else {}
    kind = str(rest.pop("type", "text"))
    kind = {"input_text": "text", "output_text": "text", "thinking": "reasoning"}.get(kind, kind)
    key = next((key for key in ("text", "value", kind, "thinking") if key in rest), None)
    if kind not in ("text", "reasoning", "tool_call") or not key:
        raise ValueError(f"a part must be text, reasoning or a tool_call, not {part!r:.60}.")
    if pop_weight(rest) == 0:
        raise ValueError("a part cannot be left untrained alone. Mark its whole turn.")
    value = rest.pop(key)
    _leave(rest, unused)
    return kind, value


def _leave(rest: dict[str, Any], unused: set[str]) -> None:
    for key in (key for key, value in rest.items() if not is_empty(value)):
        if key in MEDIA:
            raise ValueError(f"it has {key}. {NO_MEDIA} Remove such rows.")
        unused.add(f"a turn's {key!r}")


def _append(messages: list[Message], message: Message) -> None:
    """An answer's text and the calls after it are one turn, with no end token between."""
    last = messages[-1] if messages else {}
    is_call = "tool_calls" in message and not message["content"].strip()
    if last.get("role") != "assistant" or not is_call or "reasoning_content" in message:
        messages.append(message)
    elif last.get("weight") != message.get("weight"):
        raise ValueError("a call is one turn with the answer before it. Train both, or neither.")
    else:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so only its place tells which call a result answers."""
    keys, asked = [], 0
    places: dict[str, int] = {}
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            asked = index
            places = {str(x.get("id", "")): n for n, x in enumerate(message.get("tool_calls", ()))}
        place = places.get(str(message.get("tool_call_id")), len(places))
        keys.append((asked, place if message["role"] == "tool" else -1, index))
    return [messages[index] for *_, index in sorted(keys)]


def _calls(value: Any) -> list:
    value = decode_cell(value, "a tool call")
    return [] if is_empty(value) else value if isinstance(value, list) else [value]


def _call(call: Any) -> dict[str, Any]:
    """Chat templates take a call's arguments as an object, where OpenAI's files have JSON text."""
    function = call.get("function") or call if isinstance(call, dict) else {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a name: {call!r:.60}")
    given = (
        function[key] for key in ("arguments", "parameters", "args", "input") if key in function
    )
    arguments = decode_cell(next(given, None), "a tool call's arguments") or {}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def read_tools(value: Any) -> list[Any] | None:
    """As clients send them, and so as the template shows them at inference."""

    def wrapped(tool: Any) -> Any:
        if not isinstance(tool := decode_cell(tool, "a tool"), dict):
            raise ValueError(f"a tool must be an object, not {tool!r:.60}")
        if "name" not in tool or tool.get("type", "function") != "function":
            return tool
        return {"type": "function", "function": {k: x for k, x in tool.items() if k != "type"}}

    return list(map(wrapped, as_list(value, "tools"))) or None
