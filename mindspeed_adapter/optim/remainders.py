"""fp32 main params that are stored as the bf16 weight and a remainder, and rebuilt in pieces."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.ops.remainder import join, split_

# A piece needs 8 bytes an element while it is worked on, and every main param saves 2: with this
# many pieces the step gives back an eighth of the saving at most.
PIECES = 32
# Pieces start at multiples of this. A vectorised kernel may round its scalar tail differently,
# and so has a tail only where it would have one on the whole tensor.
ALIGNMENT = 1024
LARGEST_PIECE = 1 << 24


def piece_length(total: int, pieces: int = PIECES) -> int:
    """For an optimizer whose main params have `total` elements in all."""
    return min(max(total // pieces // ALIGNMENT, 1) * ALIGNMENT, LARGEST_PIECE)


class SplitMainParam:
    """The main param of `span` of a flattened bf16 parameter.

    `bucket_group` is the one that all-gathers the parameter, if any does.
    """

    def __init__(self, param: Tensor, span: slice, piece: int, bucket_group: Any = None) -> None:
        self.param, self.span, self.bucket_group = param, span, bucket_group
        self.remainder = torch.zeros_like(self.weight(), dtype=torch.int16)
        self.pieces = [
            slice(start, start + piece) for start in range(0, len(self.remainder), piece)
        ]

    def weight(self) -> Tensor:
        """The upper halves. A gather in flight would write its older copy over any change."""
        if self.bucket_group is not None and self.bucket_group.param_gather_handle is not None:
            self.bucket_group.param_gather_handle.wait()
        return self.param.data.view(-1)[self.span]

    def read(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield each piece's place and a copy of its fp32 values."""
        weight = self.weight()
        for piece in self.pieces:
            yield piece, join(weight[piece], self.remainder[piece])

    def update(self, change: Callable[[slice, Tensor], object]) -> None:
        """Have `change(place, values)` alter each piece in place."""
        weight = self.weight()
        for piece in self.pieces:
            values = join(weight[piece], self.remainder[piece])
            change(piece, values)
            split_(values, weight[piece], self.remainder[piece])
            del values  # Before the next piece is allocated.

    def to_host(self) -> Tensor:
        """The whole main param, flat, in host memory."""
        whole = torch.empty(len(self.remainder), dtype=torch.float32, device="cpu")
        for piece, values in self.read():
            whole[piece] = values
        return whole

    def load(self, whole: Tensor) -> None:
        """Set the main param, and with it the weight, from a tensor on any device."""
        flat = whole.detach().reshape(len(self.remainder))
        self.update(lambda piece, values: values.copy_(flat[piece]))

    def piece_norms(self) -> Tensor:
        """A short vector that has the main param's 2-norm."""
        norms = [torch.linalg.vector_norm(values) for _, values in self.read()]
        return torch.stack(norms) if norms else self.remainder.float()


def free_storage(main_param: Tensor, split: SplitMainParam) -> None:
    """Free a main param's storage, and leave `split` in its place.

    The tensor still carries the gradient, the shape and Megatron's attributes, and is the key of
    Adam's state. Code that does not know of `split` reads NaN, and fails if it writes.
    """
    main_param.data = main_param.new_full([1] * main_param.dim(), torch.nan).expand(
        main_param.shape
    )
    vars(main_param)["split_main_param"] = split


def split_of(main_param: Tensor | None) -> SplitMainParam | None:
    """None for a main param that holds its own values."""
    return getattr(main_param, "split_main_param", None)
