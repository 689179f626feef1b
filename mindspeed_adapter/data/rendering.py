"""A conversation as a chat template shows it, with nothing lost on the way."""

import copy
import json
from functools import partial
from typing import Any

from jinja2 import TemplateError

from mindspeed_adapter.data.limits import TOKENIZED_LENGTH

RESULT = "probe_result"


def render(tokenizer: Any, messages: list, tools: Any, **options: Any) -> str:
    """`tokenizer` is transformers', and `options` go to its `apply_chat_template`."""
    apply = partial(tokenizer.apply_chat_template, tools=tools, tokenize=False, **options)
    try:
        return apply(messages)
    except TypeError:  # DeepSeek's templates take a call's arguments as JSON text.
        return apply([_with_text_arguments(message) for message in messages])


def render_checked(tokenizer: Any, messages: list, tools: Any, **options: Any) -> str:
    """A ValueError if the template refuses it, or drops a system prompt, a tool or a result."""
    # A template may quote a result, so a plain word stands in for each.
    probed = [m | {"content": RESULT} if m["role"] == "tool" else m for m in messages]
    results = sum(message["role"] == "tool" for message in messages)
    try:
        text = render(tokenizer, messages, tools, **options)
        if results and render(tokenizer, probed, tools, **options).count(RESULT) < results:
            raise ValueError(
                "the chat template leaves out a tool's result. Use one that has tools."
            )
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the chat template refuses it: {error}") from error
    check_text(text)
    require_names(tools, text)
    require_texts([m["content"] for m in messages if m["role"] == "system"], text)
    return text


def check_text(text: str) -> None:
    text.encode()  # JSON can spell half a surrogate pair, on which tokenizers fail obscurely.
    if len(text) > TOKENIZED_LENGTH:
        raise ValueError(f"the conversation has over {TOKENIZED_LENGTH:,} characters. Split it.")


def is_shown(part: str, text: str) -> bool:
    return "".join(part.split()) in "".join(text.split())  # Templates trim and indent.


def require_names(tools: Any, text: str) -> None:
    for tool in tools or ():
        name = (tool.get("function") or tool).get("name") if isinstance(tool, dict) else None
        if name and str(name) not in text:
            raise ValueError(
                f"the chat template leaves out the tool {name!r}. Use a template that has tools."
            )


def require_texts(parts: list[str], text: str) -> None:
    for part in parts:
        if not is_shown(part, text):
            raise ValueError(
                f"the chat template leaves out {part!r:.60}. Put that text where the template "
                "shows it, or choose a --prompt-type, which keeps <think> in an answer's content."
            )


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    message = copy.deepcopy(message)
    for function in (call["function"] for call in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message
