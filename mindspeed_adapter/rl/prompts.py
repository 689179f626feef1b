"""Prompts and their labels, read and checked before any device is taken."""

import json
import random
import re
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mindspeed_adapter.data import conversations, rendering, turns
from mindspeed_adapter.data.files import find_files
from mindspeed_adapter.data.rows import ReadOptions, Row, read_rows
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import dest_of, logger
from mindspeed_adapter.rl.engine.client import room
from mindspeed_adapter.rl.flags import LABELLED, reward_problems
from mindspeed_adapter.rl.rollout import encode

MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""")  # In a table's cell.


@dataclass
class Prompt:
    text: Any  # Messages stay a list only for a generate function that renders them itself.
    length: int  # In tokens.
    label: Any
    metadata: dict[str, Any]


def read_prompts(args: Namespace, source: str, tokenizer: Any, is_trained: bool) -> list[Prompt]:
    files, _ = find_files(source, args.input_format)
    options = ReadOptions(args.encoding, args.delimiter, not args.no_quoting)
    cap = (not is_trained and args.eval_max_response_len) or args.rollout_max_response_len
    flag = "--rollout-max-prompt-len" if is_trained else "--eval-max-prompt-len"
    longest, prompts, skipped = getattr(args, dest_of(flag)), [], 0
    unused: set[str] = set()
    for row in read_rows(files, (), options):
        try:
            rest = dict(row.values)
            given = _pop(rest, row, args.input_key, "--input-key")
            label, metadata = _label(args, row, rest)
            if args.tool_key and (column := conversations.find_column(rest, args.tool_key)):
                metadata["tools"] = turns.read_tools(rest[column])
                if args.custom_generate_function_path and not args.apply_chat_template:
                    del rest[column]  # The function renders them.
            text = _text(args, row.place, given, rest, tokenizer, unused)
        except ValueError as error:
            raise AdapterError(f"{row.place}: {error}") from error
        plain = text if isinstance(text, str) else "".join(m.get("content") or "" for m in text)
        length = len(encode(tokenizer, plain))
        if longest and length > longest:
            skipped += 1
        elif room(args.context_length, length) < (cap or 1):
            raise AdapterError(
                f"{row.place}: the prompt's {length} tokens and a response of {cap or 1} do not "
                f"fit the model's context of {args.context_length}. Leave it out with {flag}, or "
                "lower --rollout-max-response-len and --eval-max-response-len."
            )
        else:
            prompts.append(Prompt(text, length, label, metadata))
    if not prompts:
        raise AdapterError(f"{source} holds no prompts{f' within {flag}' * bool(skipped)}.")
    if skipped:
        logger.warning(
            f"{source}: {flag} leaves out {skipped} of {skipped + len(prompts)} prompts."
        )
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


def _pop(rest: dict[str, Any], row: Row, name: str, flag: str) -> Any:
    if not (column := conversations.find_column(row.values, name)):
        raise ValueError(f"no column {name!r}; found {list(row.values)}. Choose one with {flag}.")
    rest.pop(column, None)
    return row.values[column]


def _label(args: Namespace, row: Row, rest: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A row's label and its metadata."""
    label = _pop(rest, row, args.label_key, "--label-key") if args.label_key else None
    metadata: Any = None
    if args.metadata_key != "metadata" or conversations.find_column(rest, "metadata"):
        metadata = _pop(rest, row, args.metadata_key, "--metadata-key")
    if isinstance(metadata, str) and metadata.strip():
        with suppress(ValueError):  # A table's cell holds it as JSON.
            metadata = json.loads(metadata)
    metadata = {} if turns.is_empty(metadata) else metadata
    if not isinstance(metadata, dict):
        raise ValueError(f"the metadata must be a JSON object, not {metadata!r:.60}.")
    if not args.custom_rm_path:
        kind = str(metadata.get("rm_type") or args.rm_type)
        for problem in reward_problems(args, kind):
            raise ValueError(problem)
        is_blank = str(label).strip().lower() in ("", "nan")
        kind = kind.removeprefix("boxed_")
        if kind in LABELLED and (is_blank or not isinstance(label, str | int | float)):
            raise ValueError(f"the label must be text or a number, not {label!r:.60}.")
        if kind == "dapo" and not re.fullmatch(r"\s*-?\d[\d,]*(\.0*)?\s*", str(label)):
            raise ValueError(f"--rm-type dapo needs whole numbers, not {label!r:.60}. Use math.")
        if kind == "ifbench" and not metadata.get("instruction_id_list"):
            raise ValueError("--rm-type ifbench needs an instruction_id_list in the metadata.")
        if kind == "gpqa" and (is_blank or label is None) and not metadata.get("correct_letter"):
            raise ValueError("--rm-type gpqa needs a label, or a correct_letter in the metadata.")
    return label, metadata


def _text(
    args: Namespace, place: str, given: Any, rest: dict[str, Any], tokenizer: Any, unused: set[str]
) -> Any:
    for name, reason in conversations.refusals(rest, conversations.REFUSED_PROMPTS):
        raise ValueError(f"the column {name}: {reason} Remove it.")
    if turns.is_empty(given) or not isinstance(given, str | list):
        raise ValueError(f"a prompt is text, or a list of messages, not {given!r:.60}.")

    is_text = isinstance(given, str) and not MESSAGES.match(given)
    names = conversations.SETTING | ({"tools": (args.tool_key,)} if args.tool_key else {})
    cells = {key: conversations.pop_cells(rest, x) for key, x in names.items()}
    conversations.name_unused(rest, unused)
    if not args.apply_chat_template:
        is_bare = all(turns.is_empty(x) for each in cells.values() for x in each)
        if is_bare and not is_text and args.custom_generate_function_path:
            return turns.read_turns(given, {}, unused)
        if not (is_text and is_bare):
            raise ValueError("the row has messages, a system or tools. Add --apply-chat-template.")
        rendering.check_text(str(given))
        return str(given)
    messages = turns.read_turns(
        [{"role": "user", "content": given}] if is_text else given, {}, unused
    )
    if not any(m["role"] == "user" for m in messages) or any(
        m["role"] == "user" and not m["content"].strip() for m in messages
    ):
        raise ValueError("a prompt needs a question, and each question needs content.")
    chat = conversations.with_setting(place, messages, cells, unused)
    options = {} if args.enable_thinking is None else {"enable_thinking": args.enable_thinking}
    options |= (args.apply_chat_template_kwargs or {}) | {"add_generation_prompt": True}
    return rendering.render_checked(tokenizer, chat.messages, chat.tools, **options)
