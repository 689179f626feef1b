"""The trainer's side: finding what changed since the last acknowledged update."""

from collections.abc import Iterable, Iterator, Mapping

import numpy
import torch
from torch import Tensor
from xxhash import xxh3_128_hexdigest

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl.sync.parts import (
    ENCODINGS,
    Change,
    Header,
    Span,
    UpdateError,
    pack,
    receipt,
)

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
}
MOST_IN_A_SPAN = 1 << 27  # Elements. It bounds the working memory, and positions fit 32 bits.


class Encoder:
    """Turns named tensors into the parts of an update. It keeps one copy of them on the host.

    Where `senders` processes each have some of the tensors, each has its own `sender` number.
    Without `deltas` every update is full, and no copy is kept.
    """

    def __init__(
        self,
        encoding: str = "deltas_zstd",
        buffer_size: int = 512 << 20,
        *,
        deltas: bool = True,
        sender: int = 0,
        senders: int = 1,
    ) -> None:
        if encoding not in ENCODINGS:
            raise AdapterError(f"The encoding is {encoding!r}. Use one of {', '.join(ENCODINGS)}.")
        self.version: int | None = None  # The last that was acknowledged.
        self.changed = self.total = 0  # Elements, in the last update.
        self._encoding, self._buffer_size, self._deltas = encoding, buffer_size, deltas
        self._sender, self._senders = sender, senders
        self._base: dict[tuple[str, int], numpy.ndarray] = {}
        self._pending: list[Change] = []
        self._awaited: tuple[int, str] | None = None

    def encode(
        self, tensors: Iterable[tuple[str, Tensor]], version: int, full: bool = False
    ) -> Iterator[bytes]:
        """Stream an update, as parts that each hold at most `buffer_size` bytes of changes.

        The first update is only hashes, for a receiver whose checkpoint has these weights already.
        """
        full = full or not self._deltas
        if full:  # Dropped first, so that two copies are never held.
            self._base, self.version = {}, None
        self._pending, self._awaited, self.changed, self.total = [], None, 0, 0
        header = Header(
            version, self.version, self._encoding, self._sender, self._senders, 0, False
        )
        spans: list[Span] = []
        held: list[Change] = []
        size = 0
        for name, tensor in tensors:
            for change in self._changes(name, tensor, full):
                cost = self._cost(change.positions, change.values)
                if held and size + cost > self._buffer_size:
                    yield pack(header, held)
                    header.index, held, size = header.index + 1, [], 0
                held.append(change)
                spans.append(change.span)
                size += cost
        header.is_last, self._awaited = True, (version, receipt(version, spans))
        yield pack(header, held)

    def commit(self, receipts: Mapping[int, str]) -> None:
        """Build on the last update from now on. `receipts` is what `Receiver.apply` returned."""
        if self._awaited is None or receipts.get(self._sender) != self._awaited[1]:
            raise UpdateError(
                "The receiver holds other weights than were sent. Send a full update."
            )
        for change in self._pending:
            key = (change.span.name, change.span.start)
            if change.positions is None:
                self._base[key] = change.values
            else:
                self._base[key][change.positions] = change.values
        self.version, self._pending = self._awaited[0], []

    def _changes(self, name: str, tensor: Tensor, full: bool) -> Iterator[Change]:
        flat, width = tensor.detach().reshape(-1), tensor.element_size()
        step = max(1, min(self._buffer_size // width, MOST_IN_A_SPAN))
        for start in range(0, len(flat), step):
            # Compared as bits: -0.0 differs from 0.0, and a NaN equals itself.
            piece = flat[start : start + step].to("cpu", copy=True)
            new = piece.view(torch.uint8).numpy().view(f"<u{width}")
            after = xxh3_128_hexdigest(new.data)
            stop = start + len(new)
            span = Span(name, DTYPES[tensor.dtype], list(tensor.shape), start, stop, None, after)
            sent = kept = Change(span, None, new)
            old, count = self._base.get((name, start)), len(new)
            if old is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
                positions = numpy.flatnonzero(old != new)
                count = len(positions)
                if self._cost(positions, values := new[positions]) < new.nbytes:
                    span.before = xxh3_128_hexdigest(old.data)
                    sent = kept = Change(span, positions, values)
            elif not full and self.version is None:
                span.before, count = after, 0
                sent = Change(span, numpy.empty(0, numpy.int64), new[:0])
            if self._deltas:
                self._pending.append(kept)
            self.changed, self.total = self.changed + count, self.total + len(new)
            yield sent

    @staticmethod
    def _cost(positions: numpy.ndarray | None, values: numpy.ndarray) -> int:
        return values.nbytes + (0 if positions is None else 4 * len(positions))
