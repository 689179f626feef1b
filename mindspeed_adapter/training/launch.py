"""Running a launcher's main function."""

import pkgutil
import sys

from mindspeed_adapter.errors import AdapterError


def launch(main: str) -> None:
    """Run "module:function". A user's fault ends the rank with its message, and no traceback.

    It is named, not passed, since importing it may already meet a broken NPU or a wrong Megatron.
    """
    try:
        pkgutil.resolve_name(main)()
    except AdapterError as error:
        # One write, so that the ranks' messages do not interleave.
        sys.stderr.write(f"mindspeed_adapter: error: {error}\n")
        sys.exit(1)
    import torch.distributed as dist

    if dist.is_initialized():
        # A rank that leaves early closes connections that the others may still be using.
        dist.barrier()
        dist.destroy_process_group()
