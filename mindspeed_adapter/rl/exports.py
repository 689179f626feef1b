"""`--save-hf`. A receiver's copy of the checkpoint is the trained model already."""

import shutil
from argparse import Namespace
from pathlib import Path

from mindspeed_adapter.data.disk import publish
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.folders import is_within

MARK = ".saved_by_train_rl"  # Only a folder that has this is ever replaced.


def folder_of(args: Namespace, done: int) -> Path:
    """slime counts rollouts from 0."""
    return Path(args.save_hf.format(rollout_id=done - 1)).resolve()


def check(args: Namespace) -> None:
    saves = (*range(args.save_interval, args.num_rollout, args.save_interval), args.num_rollout)
    for folder in {folder_of(args, done) for done in saves}:
        if any(path and is_within(path, folder) for path in (args.save, args.load, args.hf_model)):
            raise AdapterError(f"--save-hf {folder} holds this run's checkpoints. Name another.")
        _require_replaceable(folder)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise AdapterError(f"--save-hf cannot be written: {error}.") from error


def write(source: Path, folder: Path) -> None:
    """An earlier model there stays whole until the new one is."""
    _require_replaceable(folder)
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(staging, ignore_errors=True)
        shutil.copytree(source, new := staging / folder.name)
        (new / MARK).touch()
        publish([new], folder.parent)
        shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise AdapterError(f"--save-hf cannot be written: {error}.") from error


def _require_replaceable(folder: Path) -> None:
    is_empty = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not (is_empty or (folder / MARK).exists()):
        raise AdapterError(f"--save-hf {folder} holds other files. Name a new folder.")
