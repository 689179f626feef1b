"""What MindSpeed-LLM's inference.py and evaluation.py share: a launch's flags, on one process."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger, printer
from mindspeed_adapter.patching.swap import swapped


def run_script(main: Callable[[], object]) -> None:
    """Under torchrun, the first rank does the work, on all of its node's devices."""
    if os.environ.get("RANK", "0") != "0":
        return
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # Or the libraries would wait for the others.
        os.environ.pop(name, None)
    try:
        with swapped(printer, stream="stderr"):
            main()
    except AdapterError as error:
        sys.exit(f"mindspeed_adapter: error: {error}")


def parse_launch(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """`parser`'s flags, and those of `running.load`. Any other must be one of a launch's."""
    from megatron.training.arguments import add_megatron_arguments

    add = parser.add_argument
    add("--load", required=True, help="a checkpoint, or a Hugging Face model")
    add("--lora-load", help="a checkpoint of adapters for it")
    add("--tokenizer-name-or-path", help="the Hugging Face model that it came from")
    add("--bf16", dest="dtype", action="store_const", const="bfloat16", default="auto")
    add("--fp16", dest="dtype", action="store_const", const="float16")
    add("--trust-remote-code", action="store_true")
    args, others = parser.parse_known_args()
    known = add_megatron_arguments(argparse.ArgumentParser())._option_string_actions
    flags = list(dict.fromkeys(word.partition("=")[0] for word in others if word.startswith("--")))
    if unknown := [flag for flag in flags if flag not in known]:
        raise AdapterError(f"Unknown flags: {' '.join(unknown)}. --help lists this script's own.")
    if flags:
        logger.warning(
            "the checkpoint describes the model, and transformers runs it in one process. So "
            f"these have no effect: {' '.join(flags)}"
        )
    home = args.tokenizer_name_or_path
    args.hf_model = home if home and Path(home, "config.json").is_file() else None
    args.model, args.base = (
        (args.lora_load, Path(args.load)) if args.lora_load else (args.load, None)
    )
    if args.base and (args.base / "config.json").is_file():
        args.hf_model, args.base = args.load, None
    return args
