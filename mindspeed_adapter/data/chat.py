"""A conversation's token ids, and which of them are trained.

A conversation is rendered whole, as inference renders it. Answers are then found in that text,
between the header and the end token that the template showed for a known conversation.
"""

import copy
import json
import re
from contextlib import suppress
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy
from jinja2 import TemplateError

from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.errors import AdapterError

# A Unicode non-character. Inside a delimiter that a sample typed, it keeps that from matching.
BREAK = "\ufdd0"
SYSTEM, ASK, ANSWER, AGAIN, LAST, RESULT = (f"probe{n}text" for n in range(6))


class Chat:
    """`tokenizer` is transformers'. With no `prompt_type`, its own template is used."""

    def __init__(self, tokenizer: Any, prompt_type: str | None, thinking: bool | None) -> None:
        if not (prompt_type or tokenizer.chat_template):
            raise AdapterError(
                f"the tokenizer has no chat template. Pass --prompt-type, one of "
                f"{', '.join(PROMPT_TYPES)}, or use the instruction-tuned model's tokenizer."
            )
        self.tokenizer, self.template = tokenizer, PROMPT_TYPES.get(prompt_type or "")
        self.options = {} if thinking is None else {"enable_thinking": thinking}
        self.added = _any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._breaking: Any = None
        try:
            self._probe(trains_thinking=bool(thinking))
        except (TemplateError, ValueError, TypeError) as error:
            name = (
                f"--prompt-type {prompt_type}" if prompt_type else "the tokenizer's chat template"
            )
            raise AdapterError(f"{name} cannot be used: {error}") from error

    def _render(self, messages: list, tools: Any = None, prompts: bool = False) -> str:
        render = partial(
            self.tokenizer.apply_chat_template,
            tools=tools,
            chat_template=self.template,
            add_generation_prompt=prompts,
            tokenize=False,
            **self.options,
        )
        try:
            return render(messages)
        except TypeError:  # DeepSeek's templates take a call's arguments as JSON text.
            return render([_with_text_arguments(message) for message in messages])

    def _probe(self, trains_thinking: bool) -> None:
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
        self.header, self.end = _any_of(headers), _any_of(end[0] for end in ends if end)
        # What the template itself puts after the header, such as an empty pair of think markers.
        inserted = {lead.removeprefix(common) for lead in leads} - {""}
        self.inserted = _any_of(() if trains_thinking else inserted)

        with suppress(TemplateError):  # Some have no system role.
            text += self._render([_turn("system", SYSTEM), *turns])
        for extra in sorted(inserted, key=len, reverse=True):
            text = text.replace(extra, "") if extra.strip() else text
        delimiters = {getattr(self.tokenizer, f"{name}_token") for name in ("bos", "eos", "pad")}
        delimiters |= set(self.added.findall(text))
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

    def encode(self, messages: list[dict], tools: Any) -> tuple[numpy.ndarray, numpy.ndarray, int]:
        """Returns the ids, whether each is trained, and how many delimiters the sample typed."""
        messages, tools = self._escaped(messages), self._escaped(tools)
        try:
            text = self._render(messages, tools)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {error}") from error
        text.encode()  # JSON can spell half a surrogate pair, on which tokenizers fail obscurely.
        answers = [message for message in messages if message["role"] == "assistant"]
        spans = self._spans(text)
        if len(spans) != len(answers):
            raise ValueError(
                f"the chat template shows {len(spans)} of its {len(answers)} answers. Check that "
                "each follows a question or a tool's result."
            )
        for answer, (start, stop) in zip(answers, spans, strict=True):
            _require_names(answer.get("tool_calls"), text[start:stop])
            # Templates drop the reasoning of earlier turns on purpose.
            parts = re.split("</?think>", answer["content"])
            parts = [answer.get("reasoning_content", ""), *parts]
            _require_texts(parts if answer is answers[-1] else parts[-1:], text[start:stop])
        _require_names(tools, text)
        _require_texts([m["content"] for m in messages if m["role"] == "system"], text)
        spans = [s for s, answer in zip(spans, answers, strict=True) if answer.get("weight", 1)]

        ids, ends = (self._tokenize if self.tokenizer.is_fast else self._tokenize_pieces)(
            text, spans
        )
        trained = numpy.zeros(len(ids), bool)
        for span in spans:  # The tokens that end inside it.
            trained[slice(*numpy.searchsorted(ends, span, "right"))] = True
        return numpy.array(ids, numpy.int32), trained, text.count(BREAK)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.delimiter.sub(lambda found: found[0][0] + BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return [self._escaped(each) for each in value] if isinstance(value, list) else value

    def _spans(self, text: str) -> list[tuple[int, int]]:
        spans, at = [], 0
        while (header := self.header.search(text, at)) and (
            end := self.end.search(text, header.end())
        ):
            inserted = self.inserted.match(text, header.end(), end.start())
            spans.append(((inserted or header).end(), at := end.end()))
        return spans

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


def _require_names(tools: Any, text: str) -> None:
    for tool in tools or ():
        name = (tool.get("function") or tool).get("name") if isinstance(tool, dict) else None
        if name and str(name) not in text:
            raise ValueError(
                f"the chat template leaves out the tool {name!r}. Use a template that has tools."
            )


def _require_texts(parts: list[str], text: str) -> None:
    shown = "".join(text.split())  # Templates trim and indent.
    for part in parts:
        if "".join(str(part).split()) not in shown:
            raise ValueError(
                f"the chat template leaves out {part!r:.60}. Put that text where the template "
                "shows it, or choose a --prompt-type, which keeps <think> in an answer's content."
            )


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    message = copy.deepcopy(message)
    for function in (call["function"] for call in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _after(text: str, start: str, stop: str | None = None) -> str:
    if start not in text or (stop and stop not in text):
        raise ValueError("it does not render every message.")
    rest = text.partition(start)[2]
    return rest.partition(stop)[0] if stop else rest


def _any_of(texts: Any) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
