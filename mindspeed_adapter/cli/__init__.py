"""The `mindspeed-adapter` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`. Only the one
asked for is imported, so that `--help` does not wait for torch.
"""

import argparse
import importlib
import logging
import sys

from mindspeed_adapter import __version__
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import printer
from mindspeed_adapter.patching.swap import swapped

COMMANDS = {
    "doctor": "report the platform, the versions and known conflicts",
    "selftest": "check each operator, and under torchrun the collectives, on this device",
    "flags": "list the launch flags that the adapter adds or changes, each with its status",
    "plan": "check a job's flags and estimate its memory and traffic, with no device or data",
    "try-scripts": "train MindSpeed-LLM's launch scripts for two steps, made small, on the CPU",
    "patches": "list the patches, or check them against the installed Megatron",
    "preprocess": "turn raw text or instructions into indexed datasets",
    "import-hf": "write a Hugging Face model as a Megatron checkpoint",
    "export-hf": "write a Megatron checkpoint as a Hugging Face model",
    "generate": "print a model's reply to a prompt",
    "chat": "talk to a model",
    "evaluate": "score a model with lm-evaluation-harness",
    "run": "run an unmodified Megatron script with the patches installed",
}


def main(argv: list[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="mindspeed-adapter", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    try:
        for name, summary in COMMANDS.items():
            subparser = subparsers.add_parser(
                name, help=summary, description=summary, allow_abbrev=False
            )
            if argv[:1] == [name]:
                command = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
                command.add_arguments(subparser)
        for name in ("httpx", "httpx2"):  # Megatron's import has each request to the Hub logged.
            logging.getLogger(name).setLevel(logging.WARNING)
        with swapped(printer, stream="stdout" if argv[:1] == ["run"] else "stderr"):
            args = parser.parse_args(argv)
            return command.run(args)
    except AdapterError as error:
        print(f"mindspeed-adapter: error: {error}", file=sys.stderr)
        return 1
