"""Convert attention's five layouts to and from a list of sequences, each [N, S, D]."""

from itertools import pairwise

import torch

from tests.support.npu.kernels.registry import require

LANES = 8
MAX_TOKENS = 2**20


class Layout:
    """One side of a call: the queries, or the keys and values. `ends` applies to TND."""

    def __init__(self, name: str, heads: int, ends: list[int] | None):
        self.name, self.heads, self.ends = name, heads, ends

    def split(self, x):
        """-> fp32 sequences [N, S, D]."""
        x = x.float()
        if self.name in ("BSH", "SBH"):
            require(x.size(-1) % self.heads == 0, "H must be a multiple of the head count")
            x = x.unflatten(-1, (self.heads, -1))
        require(x.size(self._axes.index("N")) == self.heads, "the head count must match the shape")
        require(x.size(self._axes.index("S")) <= MAX_TOKENS, "S must be at most 1M")
        if self.name == "TND":
            return list(x.transpose(0, 1).split(self._lengths(len(x)), 1))
        require(len(x) <= 2 * MAX_TOKENS, "B must be at most 2M")
        return list(x.permute([self._axes.index(axis) for axis in "BNSD"]))

    def join(self, sequences, dtype):
        if self.name == "TND":
            x = torch.cat(sequences, 1).transpose(0, 1)
        else:
            x = torch.stack(sequences).permute(["BNSD".index(axis) for axis in self._axes])
        return (x.flatten(2) if "H" in self.name else x).to(dtype).contiguous()

    def join_statistic(self, sequences, softmax_layout: str):
        """Sequences [N, S, 1] -> [B, N, S, 8], or [T, N, 8] for TND."""
        sequences = [each.expand(-1, -1, LANES) for each in sequences]
        if self.name != "TND":
            return torch.stack(sequences)
        if softmax_layout == "TND":
            return self.join(sequences, torch.float32)
        # Despite the shape, the data is one [N, S, 8] block after another.
        return torch.cat([each.flatten() for each in sequences]).view(-1, self.heads, LANES)

    def split_statistic(self, x, softmax_layout: str, queries):
        """The inverse of `join_statistic`."""
        lengths = [each.size(1) for each in queries]
        packed = self.name == "TND"
        rows = (sum(lengths), self.heads) if packed else (len(lengths), self.heads, lengths[0])
        require(
            x is not None and x.dtype == torch.float32 and x.shape == (*rows, LANES),
            f"softmax_max and softmax_sum must be fp32 {[*rows, LANES]}",
        )
        first = x[..., :1]
        require(x.isclose(first, 0, 0, equal_nan=True).all(), "the eight lanes must be equal")
        if softmax_layout == "TND":
            return self.split(first)
        blocks = first.flatten().split([self.heads * length for length in lengths])
        return [block.view(self.heads, len(block) // self.heads, 1) for block in blocks]

    @property
    def _axes(self) -> str:
        return self.name.replace("H", "ND").replace("T", "S")

    def _lengths(self, total: int) -> list[int]:
        require(self.ends, "TND needs actual_seq_qlen and actual_seq_kvlen")
        require(len(self.ends) <= 1024, "TND takes at most 1024 sequences")
        lengths = [end - start for start, end in pairwise([0, *self.ends])]
        require(
            self.ends[0] > 0 and min(lengths) >= 0 and self.ends[-1] == total,
            "sequence lengths must be cumulative ends, with no leading zero, that finish at T",
        )
        return lengths
