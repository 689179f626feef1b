"""Writing files that outlast a crash, and taking turns at it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from mindspeed_adapter.errors import AdapterError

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
def locked(lock: Path) -> Iterator[None]:
    """Make the folder of `lock`, and be the only process that holds it. It leaves no file."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
    except OSError as error:
        raise AdapterError(f"cannot write in {lock.parent}: {error}.") from error


def set_aside(path: Path) -> Path:
    """Where a file or a folder waits while a new one takes its name."""
    return path.with_name(f".replaced_{path.name}")


def publish(paths: list[Path], folder: Path) -> None:
    """Move files or folders from a staging directory into `folder`: all of them, or none.

    Several cannot be renamed at once. What they replace leaves in the reverse order, so the last
    of `paths`, by which readers know the rest, never stands beside another run's files.
    """
    for path in paths:
        for each in (*path.rglob("*"), path):
            sync(each)
    old = [folder / path.name for path in paths[::-1] if (folder / path.name).exists()]
    with ExitStack() as undo:
        for source, target in [(x, set_aside(x)) for x in old] + [
            (x, folder / x.name) for x in paths
        ]:
            shutil.rmtree(target, ignore_errors=True)  # What a killed run had set aside.
            undo.callback(lambda a, b: a.exists() or b.replace(a), source, target)
            source.replace(target)
        undo.pop_all()
    sync(folder)
    for path in paths:  # It is deleted with the staging directory.
        if set_aside(folder / path.name).exists():
            set_aside(folder / path.name).replace(path)
