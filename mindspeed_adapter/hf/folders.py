"""Writing a folder that is whole or unusable."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from mindspeed_adapter.data.disk import holding, sync
from mindspeed_adapter.errors import AdapterError

PARTIAL = ".partial"
LOCK = ".partial.lock"


def is_within(path: str | Path, folder: str | Path) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def content(folder: Path) -> list[str]:
    """What is in `folder`, apart from the remains of an interrupted run."""
    return sorted(set(os.listdir(folder)) - {PARTIAL, LOCK, "lost+found"})


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and be the only process that writes in it."""
    try:
        with holding(folder / LOCK):
            yield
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
        for path in filter(Path.is_file, staging.rglob("*")):
            sync(path)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    for path in sorted(staging.iterdir(), key=lambda path: (path.name == last, path.name)):
        path.rename(folder / path.name)
    staging.rmdir()
