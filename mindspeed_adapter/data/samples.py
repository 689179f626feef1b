"""Prepared instruction samples as training sequences: shuffled, packed and padded."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split

from mindspeed_adapter.data.instructions import IGNORED, prefixes
from mindspeed_adapter.errors import AdapterError


class Samples:
    """The entries of some prepared datasets, cut to `length` tokens. A pair has two sides."""

    def __init__(self, paths: Sequence[str], length: int, is_paired: bool = False) -> None:
        self.sources = []
        for path in paths:
            columns = [IndexedDataset(each) for each in prefixes(path, is_paired)]
            self.sources.append(sides := [columns[:2], columns[2:]] if is_paired else [columns])
            same = (
                numpy.array_equal(ids.sequence_lengths, x.sequence_lengths)
                for ids, *others in sides
                for x in others
            )
            if not all(same) or len(columns[0]) != len(columns[-1]):
                raise AdapterError(f"The datasets of {path} disagree. Prepare them again.")
        self.starts = [0, *itertools.accumulate(len(sides[0][0]) for sides in self.sources)]
        whole = numpy.concatenate(
            [numpy.max([ids.sequence_lengths for ids, *_ in sides], 0) for sides in self.sources]
        )
        self.length, self.lengths, self.sides = length, whole.clip(max=length), 1 + is_paired
        long = numpy.flatnonzero(whole > length).tolist()
        lost = [n for n in long if any((side[1][1:] == IGNORED).all() for side in self[n])]
        self.lengths[lost] = 0
        self.truncated, self.dropped = len(long) - len(lost), int((self.lengths == 0).sum())

    def __getitem__(self, index: int) -> list[list[numpy.ndarray]]:
        """Each side's ids, labels and mask, which numbers the samples that MindSpeed has packed."""
        source = bisect.bisect_right(self.starts, index) - 1
        entry = int(index - self.starts[source])
        sides = [[x[entry][: self.length] for x in side] for side in self.sources[source]]
        return [[*side, numpy.ones_like(side[0])][:3] for side in sides]


def best_fit(indices: numpy.ndarray, lengths: numpy.ndarray, size: int) -> list[list[int]]:
    """Put each sample into the sequence that it fills best."""
    packs: list[list[int]] = []
    waiting: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # Sorted. Each has a sequence waiting.
    for index, length in zip(indices.tolist(), lengths[indices].tolist(), strict=True):
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            packs.append([])
            room, pack = size, packs[-1]
        else:
            room = rooms[place]
            pack = waiting[room].pop()
            if not waiting[room]:
                del rooms[place]
        pack.append(index)
        if not waiting[room - length]:
            bisect.insort(rooms, room - length)
        waiting[room - length].append(pack)
    return packs


class Sequences(torch.utils.data.Dataset):
    """`size` sequences, going round the samples as often as that takes. None is one round."""

    def __init__(
        self,
        samples: Samples,
        indices: numpy.ndarray,
        split: Split,
        size: int | None,
        seed: int | None,
        packs: bool,
        resets_positions: bool,
    ) -> None:
        self.samples, self.split, self.seed = samples, split, seed
        self.resets_positions = resets_positions
        self.rows: Any = indices[:, None]
        if packs:
            self.rows = best_fit(
                indices[_order(len(indices), seed, 0)], samples.lengths, samples.length
            )
        self.size = size or len(self.rows)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        """Each entry is [S], but for `length`, and `cu_seqlens` [S + 1], which ends in S's.

        For pairs each has a first axis of 2, and `pair` numbers a sequence's pairs.
        """
        epoch, place = divmod(index, len(self.rows))
        row = self.rows[_order(len(self.rows), self.seed, epoch)[place]]
        sides = list(map(self._sequence, zip(*map(self.samples.__getitem__, row), strict=True)))
        return torch.utils.data.default_collate(sides) if len(sides) > 1 else sides[0]

    def _sequence(self, samples: Sequence[list[numpy.ndarray]]) -> dict[str, torch.Tensor]:
        size = self.samples.length
        tokens, labels = numpy.zeros(size, numpy.int64), numpy.full(size + 1, IGNORED)
        starts, used = [], 0
        for ids, targets, mask in samples:
            # MindSpeed numbers the samples of a packed sequence from 1, and marks its padding with
            # 0.
            ids, targets, mask = ids[mask != 0], targets[mask != 0], mask[mask != 0]
            tokens[used : used + len(ids)], labels[used : used + len(ids)] = ids, targets
            starts += (used + numpy.flatnonzero(numpy.diff(mask, prepend=0))).tolist()
            used += len(ids)
        labels[starts] = IGNORED  # No sample predicts the next one's first token.
        starts += [used] * (used < size)  # The padding is a document too.
        offsets = numpy.full(size + 1, size, numpy.int32)
        offsets[: len(starts)] = starts
        positions = numpy.arange(size)
        if self.resets_positions:
            positions -= numpy.repeat(starts, numpy.diff([*starts, size]))
        item: dict[str, Any] = {
            "tokens": tokens,
            "labels": labels[1:].clip(min=0),
            "loss_mask": (labels[1:] != IGNORED).astype(numpy.float32),
            "position_ids": positions,
            "cu_seqlens": offsets,
            "length": used,
        }
        if self.samples.sides > 1:
            item["pair"] = numpy.repeat(range(len(starts)), numpy.diff([*starts, size]))
        return {name: torch.as_tensor(values) for name, values in item.items()}


@functools.lru_cache(8)
def _order(count: int, seed: int | None, epoch: int) -> numpy.ndarray:
    if seed is None:
        return numpy.arange(count)
    return numpy.random.RandomState([seed, epoch]).permutation(count)
