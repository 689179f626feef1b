"""Which tokens each context-parallel rank holds."""

import functools
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.ops.attention_tiles import positions_of
from mindspeed_adapter.platforms.devices import upload


class Run(NamedTuple):
    """Consecutive tokens of one document, in one chunk."""

    document: int
    chunk: int
    tokens: range  # Their positions in the whole sequence.
    local: int  # Where the first one lies on its rank.


@dataclass(frozen=True)
class TokenLayout:
    """A sequence of documents, shared among `size` ranks. Each holds its tokens in order.

    In the zigzag, each segment is split into 2 * size chunks, of which rank r holds the r-th from
    either end. In the contiguous layout it holds the r-th of `size` slices.
    """

    size: int
    ends: tuple[int, ...]  # Of the documents.
    segments: tuple[int, ...]  # Their ends too.
    is_contiguous: bool

    @classmethod
    def of(
        cls, length: int, size: int, ends: Iterable[int] = (), is_contiguous: bool = False
    ) -> "TokenLayout":
        """Tokens after the last of `ends` form one more document. Empty documents are dropped.

        A segment closes at every document end that 2 * size divides. So documents that are padded
        to such lengths each get a zigzag, as in Transformer Engine, and no segment spans samples.
        """
        ends = list(ends)
        if any(a > b for a, b in pairwise([0, *ends, length])):
            raise AdapterError(
                f"cu_seqlens must rise from 0 to at most the {length} tokens of the packed "
                "sequence, counted over all context-parallel ranks. Its largest entry is "
                f"{max(ends)}."
            )
        is_contiguous = is_contiguous or size == 1
        chunks = size if is_contiguous else 2 * size
        if length % chunks:
            raise AdapterError(
                f"A sequence of {length} tokens cannot be split into {chunks} equal chunks for "
                f"{size} context-parallel ranks. Pad it to {length + -length % chunks}."
            )
        documents = tuple(sorted({*ends, length} - {0}))
        segments = [length] if is_contiguous else [end for end in documents if end % chunks == 0]
        return cls(size, documents, tuple(segments), is_contiguous)

    def merged(self, degree: int) -> "TokenLayout":
        """The layout in which each `degree` consecutive ranks count as one."""
        return replace(self, size=self.size // degree)

    def runs(self, rank: int) -> Iterator[Run]:
        count = self.size if self.is_contiguous else 2 * self.size
        local = 0
        for start, stop in pairwise((0, *self.segments)):
            width = (stop - start) // count
            for chunk in (rank,) if self.is_contiguous else (rank, count - 1 - rank):
                first, last = start + chunk * width, start + (chunk + 1) * width
                while first < last:
                    document = bisect_right(self.ends, first)
                    tokens = range(first, min(last, self.ends[document]))
                    yield Run(document, chunk, tokens, local)
                    first, local = tokens.stop, local + len(tokens)

    def positions(self, ranks: Iterable[int]) -> Tensor:
        """Where these ranks' tokens, end to end, lie in the sequence. On the host."""
        return positions_of([run.tokens for rank in ranks for run in self.runs(rank)])

    def positions_in_documents(self, rank: int) -> Tensor:
        """How far into its document each of a rank's tokens lies. On the host."""
        starts = (0, *self.ends)
        pairs = ((run.tokens, starts[run.document]) for run in self.runs(rank))
        return positions_of([range(t.start - start, t.stop - start) for t, start in pairs])


@functools.lru_cache(64)
def orders(layout: TokenLayout, ranks: range, device: torch.device) -> tuple[Tensor, Tensor]:
    """The index that sorts these ranks' tokens, laid end to end, and the one that undoes it."""
    order = layout.positions(ranks).argsort()
    return upload(order, device), upload(order.argsort(), device)
