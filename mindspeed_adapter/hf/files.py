"""Reading files of tensors in bounded memory, and writing folders that are whole or unusable."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from mindspeed_adapter.errors import AdapterError

PARTIAL = ".partial"
LOCK = ".partial.lock"
# Pages that were read from a mapped file count as this process's memory until it is closed.
MAPPED_BYTES = 16 << 20


class MappedFiles:
    """Opens files on demand, and closes them all whenever some megabytes have been read."""

    def __init__(self, open_file: Callable[[Path], Any]) -> None:
        self.open_file = open_file
        self.opened: dict[Path, Any] = {}
        self.touched = 0

    def __getitem__(self, path: Path) -> Any:
        if self.touched > MAPPED_BYTES:
            self.opened, self.touched = {}, 0
        if path not in self.opened:
            self.opened[path] = self.open_file(path)
        return self.opened[path]

    def touch(self, tensor: Tensor) -> Tensor:
        self.touched += tensor.nbytes
        return tensor


def read_json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())  # Given bytes, it also takes a BOM.
    except (OSError, ValueError) as error:
        raise AdapterError(f"{path} cannot be read: {error}.") from error
    if not isinstance(entries, dict):
        raise AdapterError(f"{path} must hold a JSON object.")
    return entries


def write_json(path: Path, entries: dict[str, Any]) -> None:
    path.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")


def is_within(path: str | Path, folder: str | Path) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def content(folder: Path) -> list[str]:
    """What is in `folder`, apart from the remains of an interrupted run."""
    return sorted(set(os.listdir(folder)) - {PARTIAL, LOCK, "lost+found"})


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and be the only process that writes in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / LOCK):
            try:
                yield
            finally:
                (folder / LOCK).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise AdapterError(f"Cannot write {folder}: {error}.") from error


@contextmanager
def staged(folder: Path, last: str) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into the empty, locked `folder` on success.

    `last` is the file by which readers know the folder, so it arrives when the rest is on disk.
    """
    if found := content(folder):
        raise AdapterError(f"{folder} is not empty: it holds {found[0]}. Name a new folder.")
    staging = folder / PARTIAL
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
        for path in staging.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    for path in sorted(staging.iterdir(), key=lambda path: (path.name == last, path.name)):
        path.rename(folder / path.name)
    staging.rmdir()
