"""Rows of raw text become indexed datasets for pretraining, one for each column."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy

from mindspeed_adapter.data.long_texts import token_ids
from mindspeed_adapter.data.output import atomic_builders
from mindspeed_adapter.data.rows import Row
from mindspeed_adapter.data.tokenizer import end_of_document
from mindspeed_adapter.data.workers import ordered_map
from mindspeed_adapter.errors import AdapterError

# A document's token ids, and the length of each sequence among them. An array crosses from a
# worker as one block; a list would cost the single writer time for every token.
type Document = tuple[numpy.ndarray, list[int]]


@dataclass
class Summary:
    """What went into one dataset."""

    prefix: str
    documents: int = 0
    tokens: int = 0
    empty: int = 0
    too_long: int = 0

    def __str__(self) -> str:
        too_long = f", {self.too_long:,} too long" if self.too_long else ""
        return (
            f"{self.prefix}.{{bin,idx}}: {self.documents:,} documents, {self.tokens:,} tokens, "
            f"{self.empty + self.too_long:,} skipped ({self.empty:,} empty{too_long})"
        )


def write_pretraining_data(
    rows: Iterable[Row],
    tokenizer: Any,
    output_prefix: str,
    columns: Sequence[str],
    *,
    append_eod: bool,
    drop_length: int | None,
    workers: int,
) -> list[Summary]:
    """Write `{output_prefix}_{column}_document.{bin,idx}` for each of `columns`.

    Documents that are empty, or have `drop_length` tokens or more, are skipped and counted.
    """
    from megatron.core.datasets.indexed_dataset import DType

    ending = [end_of_document(tokenizer)] if append_eod else []
    encode = partial(_encode_row, tokenizer, tokenizer.vocab_size, columns, ending)
    summaries = [Summary(f"{output_prefix}_{column}_document") for column in columns]
    dtype = DType.optimal_dtype(tokenizer.vocab_size)
    with (
        atomic_builders([summary.prefix for summary in summaries], dtype) as builders,
        closing(ordered_map(encode, rows, workers)) as encoded,
    ):
        for row in encoded:
            kept = [_count(*pair, drop_length) for pair in zip(row, summaries, strict=True)]
            # A row with text in only some columns leaves a document of no sequences in the
            # others, as in Megatron's own tool, so that document numbers agree among columns.
            if any(lengths for _, lengths in kept):
                for builder, document in zip(builders, kept, strict=True):
                    builder.add_document(*document)
        for column, summary in zip(columns, summaries, strict=True):
            if not summary.documents:
                raise AdapterError(
                    f"no document to write for column {column!r}: {summary.empty} rows were empty "
                    f"and {summary.too_long} too long for --seq-length."
                )
    return summaries


def _count(document: Document, summary: Summary, drop_length: int | None) -> Document:
    """Enter `document` in `summary` and return what is kept of it."""
    size = len(document[0])
    if not size:
        summary.empty += 1
    elif drop_length and size >= drop_length:
        summary.too_long += 1
        return document[0][:0], []
    else:
        summary.documents += 1
        summary.tokens += size
    return document


def _encode_row(
    tokenizer: Any, vocab_size: int, columns: Sequence[str], ending: list[int], row: Row
) -> list[Document]:
    documents = []
    for column in columns:
        try:
            texts = _texts(row.values[column])
            sequences = [x for text in texts if len(x := token_ids(tokenizer.tokenize, text))]
            ids = numpy.concatenate([*sequences, numpy.array(ending * bool(sequences), int)])
            if sequences and not 0 <= ids.min() <= ids.max() < vocab_size:
                raise ValueError(f"a token id is outside the vocabulary of {vocab_size}")
        except ValueError as error:
            raise AdapterError(f"{row.place}, column {column!r}: {error}") from error
        lengths = [len(sequence) for sequence in sequences]
        if sequences:
            lengths[-1] += len(ending)
        documents.append((ids.astype(numpy.int32), lengths))
    return documents


def _texts(value: Any) -> list[str]:
    """The texts in a cell. As in Megatron's own tool, a list holds a document's sentences."""
    texts = [text for text in (value if isinstance(value, list) else [value]) if text is not None]
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"expected text, not {type(text).__name__} {text!r:.60}")
        text.encode()  # JSON can spell half a surrogate pair, on which tokenizers fail obscurely.
    return [text for text in texts if text.strip()]
