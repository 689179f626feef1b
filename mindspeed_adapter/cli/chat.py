"""`chat`: a conversation in the terminal."""

import argparse
import sys
from contextlib import suppress
from typing import Any

from transformers import TextStreamer

from mindspeed_adapter.cli.generate import add_sampling_arguments, reply
from mindspeed_adapter.data.options import positive
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import running
from mindspeed_adapter.messages import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_model_arguments(parser)
    add_sampling_arguments(parser)
    add_history_argument(parser)


def add_history_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--history-turns", type=positive, help="earlier exchanges kept (default: all)"
    )


def run(args: argparse.Namespace) -> int:
    model, tokenizer = running.load(args)
    if not (tokenizer.chat_template or args.prompt_type):
        raise AdapterError(
            f"{args.model} has no chat template. Pass --prompt-type, or use generate."
        )
    talk(model, tokenizer, args)
    return 0


def talk(model: Any, tokenizer: Any, args: argparse.Namespace) -> None:
    logger.warning("`clear` forgets the conversation, and `exit` or Ctrl-D ends it.")
    messages: list[dict[str, str]] = []
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("> " * sys.stdin.isatty()).strip()) not in ("exit", "quit"):
            if line == "clear":
                messages = []
            elif line:
                asked = [
                    *messages[-2 * (args.history_turns or 0) :],
                    {"role": "user", "content": line},
                ]
                # Beams have no text until they end.
                is_live = (args.num_beams or model.generation_config.num_beams or 1) == 1
                streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
                try:
                    answer = reply(model, tokenizer, asked, args, streamer if is_live else None)
                except AdapterError as error:
                    logger.warning(f"{error} Type `clear`, or less.")
                    continue
                messages = [*asked, {"role": "assistant", "content": answer}]
                if not is_live:
                    print(answer)
