"""A long document's token ids, a piece at a time: a tokenizer needs 200 bytes a character."""

import re
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from os.path import commonprefix

import numpy

from mindspeed_adapter.data.limits import TOKENIZED_LENGTH

PIECE = 1 << 17
CONTEXT = 1 << 10  # Characters before a piece, which are tokenized with it and then dropped.
WORD_END = re.compile(r"(?<=\w)\W")

Tokenize = Callable[[str], list[int]]


def token_ids(tokenize: Tokenize, text: str) -> numpy.ndarray:
    """`tokenize(text)`. The text is cut only at a word's end that is seen to end a token."""
    if len(text) <= PIECE:
        return numpy.array(tokenize(text), numpy.int64)
    ending = commonprefix([tokenize(x)[::-1] for x in "17"])[::-1]  # noqa: RUF071

    def bare(text: str) -> list[int]:
        return tokenize(text)[: -len(ending) or None]

    pieces = []
    for start, stop in pairwise([0, *_cuts(bare, text), len(text)]):
        if stop - start > TOKENIZED_LENGTH:
            raise ValueError(f"over {TOKENIZED_LENGTH:,} characters have no break. Split them.")
        before = _before(text, start)
        ids = bare(before + text[start:stop])[len(bare(before)) if start else 0 :]
        pieces.append(numpy.array(ids, numpy.int64))
    return numpy.concatenate([*pieces, numpy.array(ending, numpy.int64)])


def _before(text: str, place: int) -> str:
    return text[max(place - CONTEXT, 0) : place].lstrip()


def _cuts(tokenize: Tokenize, text: str) -> Iterator[int]:
    for start in range(PIECE, len(text), PIECE):
        for found in islice(WORD_END.finditer(text, start, start + PIECE), 8):
            before, after = (
                _before(text, found.start()),
                text[found.start() : found.start() + CONTEXT].rstrip(),
            )
            if tokenize(before + after)[: len(ids := tokenize(before))] == ids:
                yield found.start()
                break
