"""The flags that say how raw data is read. `preprocess` and the launchers share them."""

import json
from argparse import ArgumentTypeError
from typing import Any

from mindspeed_adapter.data.files import FORMATS
from mindspeed_adapter.data.prompts import PROMPT_TYPES

FORMAT_NAMES = sorted(set(FORMATS.values()))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError as error:
        raise ArgumentTypeError(str(error)) from error
    return name


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise ArgumentTypeError(f"expected one character or 'tab', not {text!r}")
    return text


def _keys(text: str) -> dict[str, Any]:
    try:
        keys = json.loads(text)
    except json.JSONDecodeError:
        keys = None
    if not isinstance(keys, dict) or not all(
        isinstance(name, dict if key == "tags" else str) or name is None
        for key, name in keys.items()
    ):
        raise ArgumentTypeError(f"""expected JSON such as '{{"prompt": "question"}}', not {text}""")
    return keys


def _thinking(text: str) -> bool | None:
    choices = {"true": True, "false": False, "none": None}
    if text.lower() not in choices:
        raise ArgumentTypeError(f"expected true, false or none, not {text!r}")
    return choices[text.lower()]


def _handler(name: str) -> str | None:
    from mindspeed_adapter.data import conversations, pairs

    if name and name not in (known := (*conversations.HANDLERS, *pairs.HANDLERS)):
        raise ArgumentTypeError(f"{name} is not supported. Use one of {', '.join(known)}")
    return name or None


def _prompt_type(name: str) -> str:
    if name not in PROMPT_TYPES:
        raise ArgumentTypeError(
            f"{name} is not one of {', '.join(PROMPT_TYPES)}. Without the flag, the tokenizer's "
            "own chat template is used"
        )
    return name


# Each flag's note, and its argparse keywords.
RAW_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--handler-name": ("The raw data's style. By default, its columns decide.", {"type": _handler}),
    "--map-keys": ("JSON that names the columns of instruction data.", {"type": _keys}),
    "--prompt-type": (
        f"One of {', '.join(PROMPT_TYPES)}. By default, the tokenizer's template.",
        {"type": _prompt_type},
    ),
    "--enable-thinking": (
        "Passed to the chat template. With `true`, the think markers that it adds are trained.",
        {"type": _thinking},
    ),
    "--json-keys": ("The columns of pretraining text.", {"nargs": "+", "default": ["text"]}),
    "--append-eod": ("End each pretraining document with EOD.", {"action": "store_true"}),
    "--input-format": (
        "The raw files' format. By default, by extension.",
        {"choices": FORMAT_NAMES},
    ),
    "--encoding": ("The raw files' encoding.", {"type": _encoding, "default": "utf-8"}),
    "--delimiter": ("The CSV separator, or `tab`. By default, the header's.", {"type": _delimiter}),
    "--no-quoting": ("Quotes in CSV and TSV are ordinary text.", {"action": "store_true"}),
    "--max-samples": ("Read only this many raw rows.", {"type": positive}),
    "--workers": ("Processes that tokenize raw data.", {"type": positive, "default": 1}),
}
