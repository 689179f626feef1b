"""Tiles: the rectangles of a score matrix that one kernel call computes."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from mindspeed_adapter.platforms.devices import upload


@dataclass(frozen=True)
class Options:
    """What every call of one attention shares. See `attention`."""

    scale: float
    dropout: float = 0.0
    pad_value: bool = True
    softcap: float | None = None


@dataclass(eq=False)
class Spans:
    """Disjoint ranges of positions, in order."""

    ranges: list[range] = field(default_factory=list)
    _index: slice | Tensor | None = None

    @property
    def lengths(self) -> list[int]:
        return [len(each) for each in self.ranges]

    def index(self, device: torch.device) -> slice | Tensor:
        """Selects them along a tensor's first axis: as a view, where they leave no gap."""
        if self._index is None:
            if all(a.stop == b.start for a, b in pairwise(self.ranges)):
                self._index = slice(self.ranges[0].start, self.ranges[-1].stop)
            else:
                self._index = upload(positions_of(self.ranges), device)
        return self._index


@dataclass(eq=False)
class Tiles:
    """The i-th range of rows attends to the i-th range of columns. Every row sees some key.

    In each tile the last query is aligned with the last key. `causal` hides the keys after a
    query's own, and `window` those more than that many before it. Several tiles need a batch of 1.
    """

    causal: bool
    window: int | None
    rows: Spans = field(default_factory=Spans)
    columns: Spans = field(default_factory=Spans)


def positions_of(ranges: list[range]) -> Tensor:
    """The ranges' members, end to end, on the host."""
    lengths = torch.tensor([len(each) for each in ranges])
    shifts = torch.tensor([each.stop for each in ranges]) - lengths.cumsum(0)
    return shifts.repeat_interleave(lengths) + torch.arange(sum(map(len, ranges)))
