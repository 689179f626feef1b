"""Runs a module on the lane: `python -m tests.support.npu MODULE FLAGS`, or under torchrun."""

import argparse
import os
import runpy
import sys
from multiprocessing import spawn

from tests.support.npu import load_pretend_device, logged, prepare, select_npu_platform
from tests.support.npu.cann import CHIPS

parser = argparse.ArgumentParser(prog="python -m tests.support.npu")
parser.add_argument("--chip", choices=CHIPS, default="A2")
parser.add_argument("--without-adapter", action="store_true", help="the module imports it itself")
parser.add_argument("module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
args = parser.parse_args()

os.environ.pop("MINDSPEED_ADAPTER_PLATFORM", None)
(load_pretend_device if args.without_adapter else select_npu_platform)(args.chip)


def without_the_wheel(name):
    """Megatron's checkpoint writer spawns a process, which has no stubs to load it on."""
    data = preparation_data(name)
    return data | {"sys_path": [x for x in data["sys_path"] if x != str(prepare())]}


preparation_data, spawn.get_preparation_data = spawn.get_preparation_data, without_the_wheel
sys.argv[1:] = args.arguments
with logged() as log:
    runpy.run_module(args.module, run_name="__main__", alter_sys=True)
print(f"{log.launches} launches, {log.waits.total()} waits, slow paths: {list(log.slow_paths)}")
