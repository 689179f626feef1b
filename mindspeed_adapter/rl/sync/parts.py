"""The stored form of an update: a series of parts from each sender. docs/rl.md has the layout."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import numpy
import zstandard
from safetensors.numpy import load, save
from xxhash import xxh3_128

from mindspeed_adapter.errors import AdapterError

MAGIC, FORMAT = b"MSADELTA", 1
ENCODINGS = ("indices", "deltas", "deltas_zstd")


class UpdateError(AdapterError):
    """An update was refused. A full one fixes whatever a lost or damaged part can cause."""


@dataclass
class Span:
    """Elements `start` to `stop` of a flattened tensor, with their hashes around the update."""

    name: str
    dtype: str  # As safetensors spells it.
    shape: list[int]
    start: int
    stop: int
    before: str | None  # None if all the values are sent.
    after: str


@dataclass
class Change:
    span: Span
    positions: numpy.ndarray | None  # Rising, and counted from `start`. None means all.
    values: numpy.ndarray  # Bit patterns, as unsigned integers.


@dataclass
class Header:
    version: int
    base: int | None  # None if it builds on no version, but only on what the hashes say.
    encoding: str
    sender: int
    senders: int
    index: int
    is_last: bool


def receipt(version: int, spans: Iterable[Span]) -> str:
    """One digest of the weights that a sender's update results in."""
    results = [(span.name, span.start, span.after) for span in spans]
    return xxh3_128(json.dumps([version, results]).encode()).hexdigest()


def pack(header: Header, changes: list[Change]) -> bytes:
    is_compressed = header.encoding == "deltas_zstd"
    text = json.dumps([asdict(header), [asdict(change.span) for change in changes]])
    arrays = {"header": numpy.frombuffer(text.encode(), numpy.uint8)}
    for number, change in enumerate(changes):
        columns = {"values": change.values}
        if change.positions is not None:
            if not len(change.positions):
                continue
            columns["positions"] = _narrowed(change.positions, header.encoding)
        for kind, column in columns.items():
            table = column.view(numpy.uint8).reshape(-1, column.itemsize)
            # High bytes are nearly constant and low ones nearly random, so they compress apart.
            arrays[f"{kind}.{number}"] = (
                numpy.ascontiguousarray(table.T) if is_compressed else table
            )
    body = save(arrays)
    body = zstandard.compress(body, 1) if is_compressed else body
    return b"".join((MAGIC, bytes((FORMAT, is_compressed)), xxh3_128(body).digest(), body))


def unpack(part: bytes) -> tuple[Header, list[Change]]:
    marks, checksum, body = part[8:10], part[10:26], part[26:]
    if part[:8] == MAGIC and marks[:1] > bytes((FORMAT,)):
        raise UpdateError("it is damaged, or a newer mindspeed_adapter wrote it")
    is_compressed = marks == bytes((FORMAT, 1))
    is_whole = part[:8] == MAGIC and (is_compressed or marks == bytes((FORMAT, 0)))
    if not is_whole or checksum != xxh3_128(body).digest():
        raise UpdateError("it is damaged or cut short")
    if is_compressed != body.startswith(zstandard.FRAME_HEADER):
        raise UpdateError("it is damaged")
    arrays = load(zstandard.decompress(body) if is_compressed else body)
    fields, spans = json.loads(arrays["header"].tobytes())
    header = Header(**fields)

    def column(name: str) -> numpy.ndarray:
        if name not in arrays:
            return numpy.empty(0, numpy.uint8)
        table = numpy.ascontiguousarray(arrays[name].T if is_compressed else arrays[name])
        return table.view(f"<u{table.shape[1]}")[:, 0]

    changes = []
    for number, span in enumerate(Span(**each) for each in spans):
        positions = column(f"positions.{number}").astype(numpy.int64)
        if header.encoding != "indices":
            positions = numpy.cumsum(positions + 1) - 1
        values = column(f"values.{number}")
        changes.append(Change(span, positions if span.before else None, values))
    return header, changes


def _narrowed(positions: numpy.ndarray, encoding: str) -> numpy.ndarray:
    if encoding == "indices":
        return positions.astype("<u4")
    gaps = numpy.diff(positions, prepend=-1) - 1
    return gaps.astype("<u2" if gaps.max() < 1 << 16 else "<u4")
