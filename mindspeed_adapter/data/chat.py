"""A conversation's token ids, and which of them are trained.

A conversation is rendered whole, as inference renders it. Answers are then found in that text,
between the header and the end token that the template showed for a known conversation.
"""

import copy
import re
from contextlib import suppress
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy
from jinja2 import TemplateError

from mindspeed_adapter.data import rendering
from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.errors import AdapterError

# A Unicode non-character. Inside a delimiter that a sample typed, it keeps that from matching.
BREAK = "\ufdd0"
SYSTEM, ASK, ANSWER, AGAIN, LAST, RESULT = (f"probe{n}text" for n in range(6))

HIDDEN = "\ufdd1"  # Another. It hides a marker from the template, and is then removed.
MARKER = re.compile(f"<{HIDDEN}?/?think>")
EARLIER_REASONING = "earlier answers' reasoning, which --enable-thinking true keeps"


class Encoded(NamedTuple):
    ids: numpy.ndarray
    trained: numpy.ndarray
    delimiters: int  # How many the sample typed.
    left_out: list[str]  # What the template does not show.


class Chat:
    """`tokenizer` is transformers'. With no `prompt_type`, its own template is used."""

    def __init__(self, tokenizer: Any, prompt_type: str | None, thinking: bool | None) -> None:
        if not (prompt_type or tokenizer.chat_template):
            raise AdapterError(
                f"the tokenizer has no chat template. Pass --prompt-type, one of "
                f"{', '.join(PROMPT_TYPES)}, or use the instruction-tuned model's tokenizer."
            )
        self.tokenizer, self.thinking = tokenizer, thinking
        self.options: dict[str, Any] = {"chat_template": PROMPT_TYPES.get(prompt_type or "")}
        self.options |= {} if thinking is None else {"enable_thinking": thinking}
        self.added = _any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._breaking: Any = None
        try:
            self._probe()
        except (TemplateError, ValueError, TypeError) as error:
            name = (
                f"--prompt-type {prompt_type}" if prompt_type else "the tokenizer's chat template"
            )
            raise AdapterError(f"{name} cannot be used: {error}") from error

    def _render(self, messages: list, tools: Any = None, prompts: bool = False) -> str:
        options = self.options | {"add_generation_prompt": prompts}
        return rendering.render(self.tokenizer, messages, tools, **options)

    def _probe(self) -> None:
        roles = ("user", "assistant") * 2
        turns = [_turn(*pair) for pair in zip(roles, (ASK, ANSWER, AGAIN, LAST), strict=True)]
        text, closed = self._render(turns), _after(self._render(turns[:1]), ASK)
        opened = _after(self._render(turns[:1], prompts=True), ASK)
        leads = [opened, _after(text, ASK, ANSWER), _after(text, AGAIN, LAST)]
        common = commonprefix(leads)  # noqa: RUF071 (they are texts, not paths)
        header = common.removeprefix(closed) or common
        ends = [self.added.match(_after(text, answer).lstrip()) for answer in (ANSWER, LAST)]
        if not header.strip() or not all(ends):
            raise ValueError(
                f"an answer must lie between a header and one of the tokenizer's special tokens, "
                f"and it renders {text!r}. Use a --prompt-type, or a template that does."
            )
        headers = {header, *self._header_after_tool(turns, header)}
        tokens = list(dict.fromkeys(end[0] for end in ends[::-1] if end))
        self.end_ids: list[int] = self.tokenizer.convert_tokens_to_ids(tokens)
        self.header, self.end = _any_of(headers), _any_of(tokens)
        # What the template itself puts after the header, such as an empty pair of think markers.
        inserted = {lead.removeprefix(common) for lead in leads} - {""}
        self.inserted = _any_of(inserted)
        self.prompted = _any_of({opened.removeprefix(common)} - {""})  # The model never writes it.

        with suppress(TemplateError):  # Some have no system role.
            text += self._render([_turn("system", SYSTEM), *turns])
        for extra in sorted(inserted, key=len, reverse=True):
            text = text.replace(extra, "") if extra.strip() else text
        delimiters = {getattr(self.tokenizer, f"{name}_token") for name in ("bos", "eos", "pad")}
        delimiters |= {each for each in self.added.findall(text) if not MARKER.fullmatch(each)}
        delimiters |= {each.strip() for each in headers if not self.added.search(each)}
        self.delimiter = _any_of(each for each in delimiters if each and len(each) > 1)

    def _header_after_tool(self, turns: list, usual: str) -> list[str]:
        """Some templates go from a tool's result to the answer with another marker."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        asked = _turn("assistant", "") | {"tool_calls": [call]}
        result = _turn("tool", RESULT) | {"tool_call_id": call["id"]}
        with suppress(TemplateError, ValueError, TypeError):  # It need not know tools.
            lead = _after(self._render([turns[0], asked, result, *turns[1:]]), RESULT, ANSWER)
            return [] if usual in lead else self.added.findall(lead)[-1:]
        return []

    def encode(self, messages: list[dict], tools: Any) -> Encoded:
        messages, tools = self._escaped(messages), self._escaped(tools)
        answers = [message for message in messages if message["role"] == "assistant"]
        text, spans = self._render_answers(messages, tools, answers)
        # Templates drop the reasoning of earlier turns on purpose.
        dropped = [
            answer
            for answer, (start, stop) in zip(answers[:-1], spans, strict=False)
            if not rendering.is_shown(_parts(answer)[0], text[start:stop])
        ]
        if dropped and self.thinking:
            while dropped:
                _hide_reasoning(dropped.pop())
            text, spans = self._render_answers(messages, tools, answers)
        for answer, (start, stop) in zip(answers, spans, strict=True):
            rendering.require_names(answer.get("tool_calls"), text[start:stop])
            parts = [answer.get("reasoning_content", ""), *MARKER.split(answer["content"])]
            rendering.require_texts(
                parts if answer is answers[-1] else parts[-1:], text[start:stop]
            )
        left_out = [EARLIER_REASONING for answer in dropped if answer.get("weight", 1)]
        names = {str(message["name"]) for message in messages if "name" in message}
        left_out += ["a turn's 'name'"] * any(name not in text for name in names)
        spans = [s for s, answer in zip(spans, answers, strict=True) if answer.get("weight", 1)]
        ids, ends = (self._tokenize if self.tokenizer.is_fast else self._tokenize_pieces)(
            text, spans
        )
        trained = numpy.zeros(len(ids), bool)
        for span in spans:  # The tokens that end inside it.
            trained[slice(*numpy.searchsorted(ends, span, "right"))] = True
        return Encoded(numpy.array(ids, numpy.int32), trained, text.count(BREAK), left_out)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.delimiter.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return [self._escaped(each) for each in value] if isinstance(value, list) else value

    def _render_answers(self, messages: list, tools: Any, answers: list) -> tuple[str, list]:
        """The text, and the span of each answer in it."""
        text = rendering.render_checked(self.tokenizer, messages, tools, **self.options)
        text, found, at = text.replace(HIDDEN, ""), [], 0
        while (header := self.header.search(text, at)) and (
            end := self.end.search(text, header.end())
        ):
            found.append((header.end(), at := end.end()))
        if len(found) != len(answers):
            raise ValueError(
                f"the chat template shows {len(found)} of its {len(answers)} answers. Check that "
                "each follows a question or a tool's result."
            )
        spans = []
        for answer, (start, stop) in zip(answers, found, strict=True):
            is_own = self.thinking or "</think>" in answer["content"]
            lead = (self.prompted if is_own else self.inserted).match(text, start, stop)
            spans.append((lead.end() if lead else start, stop))
        return text, spans

    def _tokenize(self, text: str, spans: list) -> tuple[list[int], Any]:
        """The ids, and where each token ends in the text."""
        backend = self.tokenizer.backend_tokenizer
        if BREAK in text:
            backend = self._breaking = self._breaking or _dropping_breaks(backend)
        backend.no_truncation()  # A tokenizer.json may have been saved with either set.
        backend.no_padding()
        encoding = backend.encode(text, add_special_tokens=False)
        ends = numpy.array([end for _, end in encoding.offsets])
        # An end token may take the white space after it along.
        for _, stop in spans:
            if (index := encoding.char_to_token(stop - 1)) is not None:
                ends[index] = stop
        return encoding.ids, numpy.maximum.accumulate(ends)

    def _tokenize_pieces(self, text: str, spans: list) -> tuple[list[int], Any]:
        """A tokenizer written in Python gives no offsets."""
        ids: list[int] = []
        ends: list[int] = []
        for start, stop in pairwise([0, *(edge for span in spans for edge in span), len(text)]):
            for piece in text[start:stop].split(BREAK):
                ids += self.tokenizer.encode(piece, add_special_tokens=False)
            ends += [stop] * (len(ids) - len(ends))
        if BREAK not in text and ids != self.tokenizer.encode(text, add_special_tokens=False):
            raise ValueError("an answer's first token merges with its header. Strip the answer.")
        return ids, ends


def _dropping_breaks(backend: Any) -> Any:
    """Special tokens are matched first, and only then is the break split off and dropped."""
    from tokenizers import pre_tokenizers

    backend = copy.deepcopy(backend)
    steps = [pre_tokenizers.Split(BREAK, "removed"), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    return backend


def _parts(answer: dict[str, Any]) -> tuple[str, str]:
    """Its reasoning, and the rest."""
    thought, marker, rest = answer["content"].rpartition("</think>")
    thought = answer.get("reasoning_content") or thought.rpartition("<think>")[2]
    return thought.strip("\n"), rest.lstrip("\n") if marker else rest


def _hide_reasoning(answer: dict[str, Any]) -> None:
    thought, rest = _parts(answer)
    answer.pop("reasoning_content", None)
    answer["content"] = f"<{HIDDEN}think>\n{thought}\n<{HIDDEN}/think>\n\n{rest}"


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _after(text: str, start: str, stop: str | None = None) -> str:
    if start not in text or (stop and stop not in text):
        raise ValueError("it does not render every message.")
    rest = text.partition(start)[2]
    return rest.partition(stop)[0] if stop else rest


def _any_of(texts: Any) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
