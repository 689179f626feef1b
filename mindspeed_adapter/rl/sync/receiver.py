"""The engine's side: patching a local checkpoint, once the whole update is known to be right."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy
from xxhash import xxh3_128

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl.sync.parts import Change, Header, Span, UpdateError, receipt, unpack


class Place(NamedTuple):
    path: Path
    offset: int
    width: int
    dtype: str
    shape: list[int]


class Receiver:
    """Copies the safetensors checkpoint `source` to the new `folder`, and keeps that up to date.

    Tensors that no update names, such as a draft model's, stay as they are. Each of `workers`
    threads holds one part, and at most `chunk_bytes` of the checkpoint.
    """

    def __init__(
        self,
        source: str | PathLike,
        folder: str | PathLike,
        *,
        chunk_bytes: int = 512 << 20,
        workers: int = 4,
    ) -> None:
        self.version: int | None = None  # None at first, and after a failed write.
        self.folder, self._chunk_bytes, self._workers = Path(folder), chunk_bytes, workers
        files = [path for path in Path(source).glob("*") if path.is_file()]
        if not any(path.suffix == ".safetensors" for path in files):
            raise AdapterError(f"{source} has no safetensors files. Save the model in that format.")
        self._places: dict[str, Place] = {}
        try:
            for path in files:
                if path.suffix == ".safetensors":
                    self._index(path)
            self.folder.mkdir(parents=True)
            size = sum(path.stat().st_size for path in files)
            if size > (free := shutil.disk_usage(self.folder).free):
                raise OSError(f"it needs {size:,} bytes, and {free:,} are free")
            for path in files:
                shutil.copyfile(path, self.folder / path.name)
        except OSError as error:
            raise AdapterError(f"Cannot copy {source} to {folder}: {error}.") from error

    def apply(self, parts: Iterable[str | PathLike], version: int) -> dict[int, str]:
        """Bring the folder to `version`, from the files of all that update's parts, in any order.

        Returns each sender's receipt. An update that fails its checks changes nothing.
        """
        paths = [Path(part) for part in parts]
        with ThreadPoolExecutor(self._workers) as threads:
            found = list(threads.map(lambda path: self._verify(path, version), paths))
            found.sort(key=lambda each: (each[0].sender, each[0].index))
            _require_all([header for header, _ in found], version)
            # With no config.json, no engine can start on a folder that is half written.
            config, hidden = self.folder / "config.json", self.folder / ".config.json"
            if config.exists():
                config.rename(hidden)
            self.version = None
            list(threads.map(self._write, paths))
        if hidden.exists():
            hidden.rename(config)
        self.version = version
        return {
            sender: receipt(version, (s for h, spans in found if h.sender == sender for s in spans))
            for sender in range(found[0][0].senders)
        }

    def _index(self, path: Path) -> None:
        """safetensors has no call that gives a tensor's place in its file."""
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(size))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            if name in self._places:  # An engine might load the one that is not patched.
                raise AdapterError(
                    f"{path.parent} has {name} in both {self._places[name].path.name} and "
                    f"{path.name}. Remove the files that are left over."
                )
            start, stop = entry["data_offsets"]
            width = (stop - start) // max(math.prod(entry["shape"]), 1)
            self._places[name] = Place(
                self.folder / path.name, 8 + size + start, width, entry["dtype"], entry["shape"]
            )

    def _mapped(self, span: Span, writable: bool = False) -> numpy.ndarray:
        place = self._places.get(span.name)
        if place is None or (place.dtype, place.shape) != (span.dtype, span.shape):
            raise UpdateError(f"the checkpoint has no {span.name} of {span.dtype} {span.shape}")
        offset, count = place.offset + span.start * place.width, span.stop - span.start
        return numpy.memmap(
            place.path, f"<u{place.width}", "r+" if writable else "r", offset, count
        )

    def _verify(self, path: Path, version: int) -> tuple[Header, list[Span]]:
        try:
            header, changes = unpack(path.read_bytes())
            if header.version != version:
                raise UpdateError(f"it belongs to version {header.version}")
            if header.base not in (None, self.version):
                raise UpdateError(f"it builds on version {header.base}, and {self.version} is here")
            for change in changes:
                self._check_hashes(change)
        except (OSError, UpdateError) as error:
            raise UpdateError(f"Version {version} cannot use {path}: {error}.") from error
        return header, [change.span for change in changes]

    def _check_hashes(self, change: Change) -> None:
        span, old = change.span, self._mapped(change.span)
        before, after = xxh3_128(), xxh3_128()
        if change.positions is None:
            after.update(change.values.data)
        else:
            step = max(1, self._chunk_bytes // old.itemsize)
            for start in range(0, len(old), step):
                window = numpy.array(old[start : start + step])
                before.update(window.data)
                low, high = change.positions.searchsorted((start, start + step))
                window[change.positions[low:high] - start] = change.values[low:high]
                after.update(window.data)
            if before.hexdigest() != span.before:
                raise UpdateError(f"{span.name} is not what it builds on")
        if after.hexdigest() != span.after:
            raise UpdateError(f"it would give a wrong {span.name}")

    def _write(self, path: Path) -> None:
        try:
            for change in unpack(path.read_bytes())[1]:
                if len(change.values):
                    where = slice(None) if change.positions is None else change.positions
                    self._mapped(change.span, writable=True)[where] = change.values
        except OSError as error:
            raise UpdateError(f"Writing {path} into {self.folder} failed: {error}.") from error


def _require_all(headers: list[Header], version: int) -> None:
    """`headers` are sorted."""
    counts = Counter(header.sender for header in headers)
    wanted = [
        (sender, index, index == counts[sender] - 1)
        for sender in range(max((header.senders for header in headers), default=1))
        for index in range(counts[sender] or 1)
    ]
    if [(header.sender, header.index, header.is_last) for header in headers] != wanted:
        raise UpdateError(f"Version {version} lacks a part, or has one twice.")
