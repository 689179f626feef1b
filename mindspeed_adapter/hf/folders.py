"""Writing a folder that is whole or unusable."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from mindspeed_adapter.data.disk import publish
from mindspeed_adapter.errors import AdapterError

PARTIAL = ".partial"
LOCK = ".partial.lock"


def is_within(path: str | Path, folder: str | Path) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())


def content(folder: Path) -> list[str]:
    """What is in `folder`, apart from the remains of an interrupted run."""
    return sorted(set(os.listdir(folder)) - {PARTIAL, LOCK, "lost+found"})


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
        publish(sorted(staging.iterdir(), key=lambda path: path.name == last), folder)
    except SafetensorError as error:
        raise AdapterError(f"cannot write in {folder}: {error}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
