"""Prompts and their labels, read and checked before any device is taken."""

import random
from argparse import Namespace
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from mindspeed_adapter.data.files import find_files
from mindspeed_adapter.data.rows import ReadOptions, Row, read_rows
from mindspeed_adapter.errors import AdapterError

ROLES = ("system", "developer", "user", "assistant", "tool")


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
    for row in read_rows(files, (), options):
        text = _text(args, row, tokenizer)
        # A chat template writes its own special tokens.
        tokens = tokenizer.encode(text, add_special_tokens=not args.apply_chat_template)
        room = args.context_length - len(tokens) - 1  # SGLang keeps one back.
        if room < (cap or 1):
            raise AdapterError(
                f"{row.place}: the prompt's {len(tokens)} tokens and a response of {cap or 1} do "
                f"not fit the model's context of {args.context_length}. Remove the prompt, or "
                "lower --rollout-max-response-len and --eval-max-response-len."
            )
        label = _column(row, args.label_key, "--label-key") if args.label_key else None
        if not args.custom_rm_path and not isinstance(label, str | int | float):
            raise AdapterError(
                f"{row.place}: the label must be text or a number, not {label!r:.60}."
            )
        prompts.append(Prompt(text, tokens, label, cap or room))
    if not prompts:
        raise AdapterError(f"{source} holds no prompts.")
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


def _column(row: Row, name: str, flag: str) -> Any:
    if name not in row.values:
        raise AdapterError(
            f"{row.place}: no column {name!r}; found {list(row.values)}. Choose one with {flag}."
        )
    return row.values[name]


def _text(args: Namespace, row: Row, tokenizer: Any) -> str:
    given = _column(row, args.input_key, "--input-key")
    if isinstance(given, str) and given.strip():
        if not args.apply_chat_template:
            return given
        given = [{"role": "user", "content": given}]
    is_chat = isinstance(given, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in given
    )
    if not (given and is_chat):
        raise AdapterError(
            f"{row.place}: a prompt is text, or a list of messages with a role and content, not "
            f"{given!r:.60}."
        )
    for turn in given:  # A template may drop a role that it does not know, and print None.
        is_empty = turn["role"] == "user" and not turn["content"]
        is_missing = turn["content"] is None and not turn.get("tool_calls")
        if turn["role"] not in ROLES or is_empty or is_missing:
            raise AdapterError(
                f"{row.place}: a message needs content, and a role among {', '.join(ROLES)}. It "
                f"is {turn!r:.60}."
            )
    if not args.apply_chat_template:
        raise AdapterError(f"{row.place}: the prompt is messages. Add --apply-chat-template.")
    options = {} if args.enable_thinking is None else {"enable_thinking": args.enable_thinking}
    try:
        return tokenizer.apply_chat_template(
            given, add_generation_prompt=True, tokenize=False, **options
        )
    except (TemplateError, ValueError, TypeError) as error:
        raise AdapterError(f"{row.place}: --apply-chat-template failed: {error}") from error
