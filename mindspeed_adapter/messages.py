"""The wording that messages share, and notices. Importing this loads neither torch nor Megatron."""

import functools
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


def say(text: str, rank: int | None = None) -> None:
    """Print a notice on rank 0. `rank` is this process's, if the caller knows it."""
    from megatron.training import print_rank_0

    print_rank_0(f"mindspeed_adapter: {text}", rank)


@functools.cache
def say_once(text: str) -> None:
    """For a config's checks: a launch builds its config several times."""
    say(text)
