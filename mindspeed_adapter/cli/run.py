"""`run`: an unmodified script, with the patches installed first."""

import argparse
import runpy
import sys
from pathlib import Path

from mindspeed_adapter.errors import AdapterError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, help="for example, Megatron-LM's pretrain_gpt.py")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="passed to the script")


def run(args: argparse.Namespace) -> int:
    if not args.script.is_file():
        raise AdapterError(f"The script {args.script} does not exist. Give the path of a .py file.")
    # As `python SCRIPT` would have them, so that the script finds the modules beside it.
    sys.argv = [str(args.script), *args.flags]
    sys.path.insert(0, str(args.script.resolve().parent))
    runpy.run_path(str(args.script), run_name="__main__")
    return 0
