"""Running a launcher's main function."""

import pkgutil
import sys

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.training.usage import USAGE


def launch(main: str, has_own_help: bool = False) -> None:
    """Run "module:function". A user's error ends the rank with its message, and no traceback.

    It is named, not passed, since importing it may already meet a broken NPU or a wrong Megatron.
    """
    if {"-h", "--help"} & {*sys.argv[1:]} and not has_own_help:
        return print(USAGE, end="")
    sys.argv = ["--help" if word == "--help-all" else word for word in sys.argv]
    try:
        pkgutil.resolve_name(main)()
    except AdapterError as error:
        _fail(str(error))
    except SystemExit as exit:
        if exit.code is not None:
            raise
        # It gives up with a bare exit(), and gives a status when it is asked to stop.
        _fail("Megatron ended the launch before training. Rank 0 has printed the reason.")
    import torch.distributed as dist

    if dist.is_initialized():
        # A rank that leaves early closes connections that the others may still be using.
        dist.barrier()
        dist.destroy_process_group()


def _fail(cause: str) -> None:
    # One write, so that the ranks' messages do not interleave.
    sys.stderr.write(f"mindspeed_adapter: error: {cause}\n")
    sys.exit(1)
