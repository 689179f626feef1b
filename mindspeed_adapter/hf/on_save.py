"""`--enable-mg2hf-convert`: each checkpoint is exported by a process beside the training."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from mindspeed_adapter.checkpoints.ranks import gather
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.hf.config import read_origin, write_config
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.messages import logger, script_flag
from mindspeed_adapter.models.describe import describe

_running: list[tuple[subprocess.Popen, Path]] = []
_failures: list[str] = []


def check(args: Namespace) -> Iterator[str]:
    """Before any training: whether some family can express the model."""
    model = describe(vars(args) | {"vocab_size": 1})
    if model.unrecorded or not model.max_position_embeddings:  # Megatron has yet to derive those.
        return
    if args.hf_cfg_dir and not Path(args.hf_cfg_dir).is_dir():  # Not every rank should ask the Hub.
        return
    try:
        origin = Source(args.hf_cfg_dir).origin() if args.hf_cfg_dir else read_origin(vars(args))
        write_config(model, origin.get("config", {}))
    except AdapterError as error:
        yield f"--enable-mg2hf-convert could not export: {error}"


def start(args: Namespace, checkpoint: Path, iteration: int) -> None:
    """Once the checkpoint is whole."""
    if args.rank or (args.only_convert_last_checkpoint and iteration != args.train_iters):
        return
    folder = Path(args.hf_save_dir or args.save, f"mg2hf_iteration{iteration}")
    command = [sys.executable, "-m", "mindspeed_adapter", "export-hf", str(checkpoint), str(folder)]
    command += ["--hf-model", args.hf_cfg_dir] if args.hf_cfg_dir else []
    environ = {name: x for name, x in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    alone = environ | {"TQDM_DISABLE": "1", "MINDSPEED_ADAPTER_PLATFORM": "cpu"}
    _running.append((subprocess.Popen(command, env=alone), folder))


def finish() -> None:
    """Before a save, which may delete the checkpoint that is being read. A collective.

    The ranks meet once a second, so that none waits past the collectives' time limit.
    """
    if not script_flag("enable_mg2hf_convert"):
        return
    while any(gather(any(process.poll() is None for process, _ in _running))):
        time.sleep(1)
    while _running:
        process, folder = _running.pop()
        if process.returncode:
            _failures.append(f"The export to {folder} failed. Its checkpoint is whole.")
            logger.warning(_failures[-1])


def wait() -> None:
    """After the last step."""
    finish()
    raise_problems(_failures)
