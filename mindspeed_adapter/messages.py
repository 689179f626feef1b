"""The logger, and the wording that messages share. It loads neither torch nor Megatron."""

import difflib
import functools
import logging
import os
import sys
from typing import Any


def flag_of(dest: str) -> str:
    """The flag that sets an argument: `--seq-length` for `seq_length`."""
    return f"--{dest.replace('_', '-')}"


def dest_of(flag: str) -> str:
    """The inverse of `flag_of`."""
    return flag[2:].replace("-", "_")


def script_flag(dest: str) -> Any:
    """The launch's value of an argument. None in a program on megatron.core alone."""
    args = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    return getattr(args, dest, None)


def nearest_multiples(value: int, step: int) -> str:
    """What to suggest in place of a size that `step` does not divide."""
    below = value - value % step
    return f"{below} or {below + step}" if below else str(step)


def nearest_path(name: str) -> str:
    """A question about the file or folder that a mistyped path may stand for, if there is one."""
    folder, last = os.path.split(os.path.normpath(name))
    names = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    near = difflib.get_close_matches(last, names, n=1, cutoff=0.75)
    return "".join(f" Did you mean {os.path.join(folder, each)}?" for each in near)


class _Printer(logging.Handler):
    """A launch's notices stand among Megatron's lines. A command's leave its output alone."""

    stream = "stdout"

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(f"mindspeed_adapter: {record.getMessage()}", stream := getattr(sys, self.stream))
        stream.flush()


logger = logging.getLogger("mindspeed_adapter")
logger.addHandler(printer := _Printer())
logger.propagate = False


def log_rank_0(text: str, level: int = logging.WARNING) -> None:
    dist = sys.modules.get("torch.distributed")
    rank = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "0")
    if int(dist.get_rank() if dist and dist.is_initialized() else rank) == 0:
        logger.log(level, text)


log_once = functools.cache(log_rank_0)  # For a config's checks: a launch builds it several times.


def drop_records(logger: str, start: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: not str(record.msg).startswith(start))
