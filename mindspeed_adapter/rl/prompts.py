"""Prompts and their labels, read and checked before any device is taken."""

import random
import re
from argparse import Namespace
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mindspeed_adapter.data import conversations, rendering, turns
from mindspeed_adapter.data.files import find_files
from mindspeed_adapter.data.rows import ReadOptions, Row, read_rows
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger

MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")  # In a table's cell.


@dataclass
class Prompt:
    text: str
    tokens: list[int]
    label: Any
    room: int  # The most tokens that its response may have.


def read_prompts(args: Namespace, source: str, tokenizer: Any, cap: int | None) -> list[Prompt]:
    """`cap` is the longest response, or None for all that the model's context leaves."""
    files, _ = find_files(source, args.input_format)
    options = ReadOptions(args.encoding, args.delimiter, not args.no_quoting)
    prompts = []
    unused: set[str] = set()
    for row in read_rows(files, (), options):
        try:
            text, label = _read(args, row, tokenizer, unused)
        except ValueError as error:
            raise AdapterError(f"{row.place}: {error}") from error
        # A chat template writes its own special tokens.
        tokens = tokenizer.encode(text, add_special_tokens=not args.apply_chat_template)
        room = args.context_length - len(tokens) - 1  # SGLang keeps one back.
        if room < (cap or 1):
            raise AdapterError(
                f"{row.place}: the prompt's {len(tokens)} tokens and a response of {cap or 1} do "
                f"not fit the model's context of {args.context_length}. Remove the prompt, or "
                "lower --rollout-max-response-len and --eval-max-response-len."
            )
        prompts.append(Prompt(text, tokens, label, cap or room))
    if not prompts:
        raise AdapterError(f"{source} holds no prompts.")
    if unused:
        logger.warning(f"{source}: {conversations.unused_report(unused)}")
    return prompts


def take(prompts: list[Prompt], start: int, count: int, seed: int | None) -> list[Prompt]:
    """Prompts `start` on, of an endless series of epochs. With a `seed`, each is shuffled."""
    places = (divmod(place, len(prompts)) for place in range(start, start + count))
    if seed is None:
        return [prompts[index] for _, index in places]
    return [prompts[_order(len(prompts), seed + epoch)[index]] for epoch, index in places]


@lru_cache(2)
def _order(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def _read(args: Namespace, row: Row, tokenizer: Any, unused: set[str]) -> tuple[str, Any]:
    """A row's prompt as text, and its label."""
    rest = dict(row.values)

    def take(name: str, flag: str) -> Any:
        if not (column := conversations.find_column(row.values, name)):
            raise ValueError(
                f"no column {name!r}; found {list(row.values)}. Choose one with {flag}."
            )
        rest.pop(column, None)
        return row.values[column]

    given = take(args.input_key, "--input-key")
    label = take(args.label_key, "--label-key") if args.label_key else None
    is_blank = str(label).strip().lower() in ("", "nan")
    if not args.custom_rm_path and (is_blank or not isinstance(label, str | int | float)):
        raise ValueError(f"the label must be text or a number, not {label!r:.60}.")
    for name, reason in conversations.refusals(rest, conversations.REFUSED_PROMPTS):
        raise ValueError(f"the column {name}: {reason} Remove it.")
    if turns.is_empty(given) or not isinstance(given, str | list):
        raise ValueError(f"a prompt is text, or a list of messages, not {given!r:.60}.")

    is_text = isinstance(given, str) and not MESSAGES.match(given)
    cells = {key: conversations.pop_cells(rest, x) for key, x in conversations.SETTING.items()}
    conversations.name_unused(rest, unused)
    if not args.apply_chat_template:
        if not (is_text and all(turns.is_empty(x) for each in cells.values() for x in each)):
            raise ValueError("the row has messages, a system or tools. Add --apply-chat-template.")
        rendering.check_text(str(given))
        return str(given), label
    messages = turns.read_turns(
        [{"role": "user", "content": given}] if is_text else given, {}, unused
    )
    if not any(m["role"] == "user" for m in messages) or any(
        m["role"] == "user" and not m["content"].strip() for m in messages
    ):
        raise ValueError("a prompt needs a question, and each question needs content.")
    chat = conversations.with_setting(row.place, messages, cells, unused)
    options = {} if args.enable_thinking is None else {"enable_thinking": args.enable_thinking}
    options["add_generation_prompt"] = True
    return rendering.render_checked(tokenizer, chat.messages, chat.tools, **options), label
