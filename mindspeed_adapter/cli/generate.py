"""`generate`: a model's reply to one prompt."""

import argparse
import math
import sys
from typing import Any

from transformers import set_seed

from mindspeed_adapter.data.options import RAW_FLAGS, positive
from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_model_arguments(parser)
    parser.add_argument("--prompt", help="default: standard input")
    parser.add_argument("--no-chat-template", action="store_true", help="continue the plain text")
    add_sampling_arguments(parser)


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add, own = parser.add_argument, "default: the model's generation config"
    add("--system", help="the system prompt")
    add("--max-new-tokens", type=positive, default=256, help="default: 256")
    add("--temperature", type=_up_to(math.inf), help=f"0 is greedy. {own}")
    add("--top-p", type=_up_to(1), help=own)
    add("--top-k", type=int, help=own)
    add("--num-beams", type=positive, help=own)
    add("--seed", type=int)
    for flag in ("--prompt-type", "--enable-thinking"):
        add(flag, help=RAW_FLAGS[flag][0], **RAW_FLAGS[flag][1])


def _up_to(limit: float) -> Any:
    def number(text: str) -> float:
        if not 0 <= float(text) <= limit or text.lower() in ("inf", "infinity"):
            raise argparse.ArgumentTypeError(f"expected 0 to {limit}, not {text}")
        return float(text)

    return number


def run(args: argparse.Namespace) -> int:
    prompt = sys.stdin.read() if args.prompt is None else args.prompt
    if not prompt.strip():
        raise AdapterError("The prompt is empty. Pass --prompt, or write it to standard input.")
    print(reply(*running.load(args), [{"role": "user", "content": prompt}], args))
    return 0


def reply(
    model: Any, tokenizer: Any, messages: list, args: argparse.Namespace, streamer: Any = None
) -> str:
    template = PROMPT_TYPES.get(args.prompt_type)
    if (template or tokenizer.chat_template) and not getattr(args, "no_chat_template", False):
        system = [{"role": "system", "content": args.system}] if args.system else []
        thinking = {} if args.enable_thinking is None else {"enable_thinking": args.enable_thinking}
        inputs = tokenizer.apply_chat_template(
            system + messages,
            chat_template=template,
            add_generation_prompt=True,
            return_tensors="pt",
            **thinking,
        )
    elif args.system:
        raise AdapterError("--system needs a chat template. Remove it, or pass --prompt-type.")
    else:
        inputs = tokenizer(messages[-1]["content"], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf)
    if length >= limit:
        raise AdapterError(f"The prompt has {length} tokens, and the model takes {limit}.")
    names = ("temperature", "top_p", "top_k")
    sampling = {name: x for name in names if (x := getattr(args, name)) is not None}
    if args.temperature == 0:
        sampling = dict.fromkeys(names) | {"do_sample": False}
    elif sampling:
        sampling["do_sample"] = True
    if args.num_beams:
        sampling["num_beams"] = args.num_beams
    if args.seed is not None:
        set_seed(args.seed)
    ids = model.generate(
        **{name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")},
        max_new_tokens=min(args.max_new_tokens, limit - length),
        pad_token_id=tokenizer.eos_token_id,
        streamer=streamer,
        **sampling,
    )
    return tokenizer.decode(ids[0, length:], skip_special_tokens=True)
