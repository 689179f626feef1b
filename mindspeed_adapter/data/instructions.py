"""Conversations become MindSpeed-LLM's three indexed datasets, with one sample an entry."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby
from typing import Any

import numpy

from mindspeed_adapter.data.chat import EARLIER_REASONING, Chat, Encoded
from mindspeed_adapter.data.conversations import Conversation
from mindspeed_adapter.data.output import atomic_builders
from mindspeed_adapter.data.workers import ordered_map
from mindspeed_adapter.errors import AdapterError

IGNORED = -100
SHOWN = 1500
SIDES = ("chosen", "rejected")


def prefixes(prefix: str, is_paired: bool = False) -> list[str]:
    keys = ["input_ids", "labels", "attention_mask"]
    if is_paired:
        keys = [f"{side}_{key}" for side in SIDES for key in keys[:2]]
    return [f"{prefix}_packed_{key}_document" for key in keys]


@dataclass
class Summary:
    kept: int = 0
    truncated: int = 0
    empty: int = 0
    too_long: int = 0
    delimiters: int = 0
    thoughts: int = 0
    tokens: int = 0
    trained: int = 0
    example: str = ""

    def __str__(self) -> str:
        thoughts = f" {self.thoughts:,} answers lose their reasoning." * bool(self.thoughts)
        return (
            f"{self.kept:,} samples kept, of which {self.truncated:,} truncated; "
            f"{self.empty + self.too_long:,} dropped ({self.empty:,} with no question or answer, "
            f"{self.too_long:,} whose answer starts past --seq-length). {self.tokens:,} tokens, "
            f"{self.trained:,} trained. {self.delimiters:,} turn delimiters typed in samples stay "
            f"text.{thoughts}\nThe first sample, with what is trained in ⟦ ⟧:\n{self.example}"
        )


def write_instruction_data(
    samples: Iterable[Conversation],
    chat: Chat,
    outputs: list[str],
    length: int | None,
    workers: int,
    unused: set[str],
) -> Summary:
    """Labels are the ids, unshifted, with `IGNORED` where a token is not trained.

    For the four datasets of pairs, chosen and rejected samples take turns, and count as one.
    """
    summary, count = Summary(), len(outputs) // 2
    with (
        atomic_builders(outputs, numpy.int32) as builders,
        closing(ordered_map(partial(_encode, chat), samples, workers)) as encoded,
    ):
        for sides in batched(encoded, count):
            left_out = [name for side in sides for name in side[3]]
            unused.update(left_out)
            summary.thoughts += left_out.count(EARLIER_REASONING)
            if not all(trained[1:length].any() for _, trained, *_ in sides):
                has_answers = all(trained.any() for _, trained, *_ in sides)
                summary.too_long += has_answers
                summary.empty += not has_answers
                continue
            summary.truncated += any(len(ids) > (length or len(ids)) for ids, *_ in sides)
            cut = [(ids[:length], trained[:length]) for ids, trained, *_ in sides]
            columns = [x for ids, trained in cut for x in (ids, numpy.where(trained, ids, IGNORED))]
            for builder, column in zip(
                builders, [*columns, numpy.ones_like(cut[0][0])], strict=False
            ):
                builder.add_document(column, [len(column)])
            summary.kept += 1
            summary.delimiters += sum(side[2] for side in sides)
            summary.tokens += sum(len(ids) for ids, _ in cut)
            summary.trained += sum(int(trained.sum()) for _, trained in cut)
            summary.example = summary.example or "\nAnd its rejected answer:\n".join(
                marked(chat.tokenizer, *side) for side in cut
            )
        if not summary.kept:
            raise AdapterError(
                f"no sample is left: {summary.empty} have no question or answer, and in "
                f"{summary.too_long} the answer starts past --seq-length."
            )
    return summary


def marked(tokenizer: Any, ids: numpy.ndarray, trained: numpy.ndarray) -> str:
    text = ""
    for is_trained, run in groupby(zip(ids.tolist(), trained, strict=True), lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        piece = piece if len(piece) < SHOWN else f"{piece[: SHOWN // 2]} … {piece[-SHOWN // 2 :]}"
        text += f"⟦{piece}⟧" if is_trained else piece
    return text


def _encode(chat: Chat, sample: Conversation) -> Encoded:
    messages = list(sample.messages)
    while messages and not _is_answer(messages[-1]):  # Nothing after the last answer is trained.
        messages.pop()
    questions = [message["content"].strip() for message in messages if message["role"] == "user"]
    if not questions or not all(questions):
        return Encoded(numpy.empty(0, numpy.int32), numpy.empty(0, bool), 0, [])
    messages = [m if _is_answer(m) else m | {"weight": 0} for m in messages]
    try:
        return chat.encode(messages, sample.tools)
    except ValueError as error:
        raise AdapterError(f"{sample.place}: {error}") from error


def _is_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and (
        message["content"].strip() or bool(message.keys() & {"tool_calls", "reasoning_content"})
    )
