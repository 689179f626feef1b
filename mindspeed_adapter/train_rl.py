"""Train a model by RL, on Ray: `python -m mindspeed_adapter.train_rl FLAGS`."""

import importlib.util
import signal
import sys

from mindspeed_adapter.training.launch import launch

EXTRA = ("aiohttp", "math_verify", "pebble", "ray", "xxhash", "zstandard")

if __name__ == "__main__":
    if not all(map(importlib.util.find_spec, EXTRA)):
        sys.exit("mindspeed_adapter: error: RL needs `pip install 'mindspeed-adapter[rl]'`.")
    # `ray job stop` sends this, and the engines and their folders must go too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    launch("mindspeed_adapter.rl.loop:main", has_own_help=True)
