"""A checkpoint folder: a tracker file, and the iteration folders that it may name."""

from contextlib import suppress
from pathlib import Path

from mindspeed_adapter.data.disk import atomic_file, set_aside
from mindspeed_adapter.errors import AdapterError

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = -1  # Stands for the iteration of a `release` checkpoint.


def iteration_folder(root: Path, iteration: int) -> Path:
    return root / ("release" if iteration == RELEASE else f"iter_{iteration:07d}")


def is_same(root: str | Path | None, other: str | None) -> bool:
    return bool(root and other and Path(root).resolve() == Path(other).resolve())


def recovered_folder(root: Path, iteration: int) -> Path:
    """An iteration's folder, put back if a job was killed between the renames that replace it."""
    folder = iteration_folder(root, iteration)
    if not folder.exists():
        with suppress(OSError):  # There is none, or another rank was first.
            set_aside(folder).rename(folder)
    return folder


def read_tracker(root: Path) -> int | None:
    """The iteration that the tracker names, or None without a tracker."""
    path = root / TRACKER
    if not path.is_file():
        return None
    text = path.read_text(errors="replace").strip()
    if text == "release":
        return RELEASE
    if not text.isdecimal():
        raise AdapterError(
            f"{path} holds {text[:20]!r}, which names no checkpoint. "
            "Write the number of a whole iter_ folder into it."
        )
    return int(text)


def write_tracker(root: Path, iteration: int) -> None:
    with atomic_file(root / TRACKER) as stream:
        stream.write(b"release" if iteration == RELEASE else b"%d" % iteration)


def is_common(name: str) -> bool:
    """Whether a file of an iteration's folder is one that rank 0 writes and every rank reads."""
    return "/" not in name and not name.endswith(".distcp")
