"""Finding changed bytes, by the CRC-32s that `torch.save` writes and `torch.load` ignores."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from torch.distributed.checkpoint import Metadata

from mindspeed_adapter.errors import AdapterError

BLOCK = 4 << 20


def verify_archive(path: Path, part: IO[bytes] | None = None, name: str = "") -> None:
    """A file of `torch.save`, or that `part` of it."""
    try:
        with zipfile.ZipFile(part or path) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as stream:
                    while entry.CRC and stream.read(BLOCK):  # A program can switch them off.
                        pass
    except Exception as error:  # A damaged header can raise anything.
        raise AdapterError(
            f"The checkpoint file {path} is damaged{name and f' in {name}'} ({error}). Restore "
            "it, or use another iteration."
        ) from error


def verify_shards(
    folder: Path, index: Metadata, is_read: Callable[[str], bool], share: slice = slice(None)
) -> None:
    """Of the `torch_dist` shards whose keys will be read, those in `share`."""
    parts = [
        (x.relative_path, x.offset, x.length, key.fqn) for key, x in index.storage_data.items()
    ]
    for name, offset, length, key in sorted(part for part in parts if is_read(part[3]))[share]:
        with open(folder / name, "rb") as stream:
            stream.seek(offset)
            verify_archive(folder / name, io.BytesIO(stream.read(length)), key)
