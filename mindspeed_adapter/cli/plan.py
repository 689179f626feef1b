"""`plan`: a job's groups, parameters, memory and traffic, before it is launched."""

import argparse
import json
import math
import os
import sys
from contextlib import redirect_stdout

from mindspeed_adapter import platforms
from mindspeed_adapter.cli.table import markdown_table
from mindspeed_adapter.data.options import positive
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.planner.report import report

VERSION = 1  # Of the JSON.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--world-size", type=positive, required=True, metavar="N", help="the devices that train"
    )
    parser.add_argument(
        "--device-memory", type=gibibytes, metavar="GiB", help="say whether the job fits in this"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument("flags", nargs="*", metavar="FLAGS", help="the launch flags, after --")


def gibibytes(text: str) -> int:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is no number of GiB above 0")
    return math.ceil(float(text) * 2**30)


def run(args: argparse.Namespace) -> int:
    # Before torch loads: a plan touches no device, even on a host that has one.
    os.environ |= {platforms.VARIABLE: "cpu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    try:
        with redirect_stdout(sys.stderr):
            from mindspeed_adapter.planner.plan import make_plan

            plan = make_plan(args.flags, args.world_size, args.device_memory)
    except AdapterError as error:
        if args.json:
            print(json.dumps({"version": VERSION, "error": str(error)}))
        raise
    if args.json:
        print(json.dumps({"version": VERSION, **plan}))
    else:
        print("\n\n".join(report(plan, markdown_table)))
    return 0
