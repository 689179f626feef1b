"""Writing files that outlast a crash, and taking turns at it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

PARTIAL_FILE = ".partial_"  # How the name of a file starts while it is written.


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents appear at `path` whole and on disk, or not at all."""
    partial = path.with_name(f"{PARTIAL_FILE}{uuid.uuid4().hex}")
    try:
        with open(partial, "wb") as stream:
            yield stream
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def holding(lock: Path) -> Iterator[None]:
    """Make the folder of `lock`, and be the only process that holds it. It leaves no file."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
