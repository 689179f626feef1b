"""A model's config.json, in the form that transformers' classes take."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mindspeed_adapter.patching.swap import swapped


def decode_config(text: str | bytes) -> dict[str, Any]:
    """Bytes may start with a BOM. transformers writes infinity as {"__float__": "Infinity"}."""
    return json.loads(text, object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)


def reading_config(edit: Callable[[dict], dict] = dict) -> AbstractContextManager:
    """transformers reads config.json to choose a tokenizer's class, and stops at a BOM."""
    from transformers import PreTrainedConfig

    read = staticmethod(lambda path: edit(decode_config(Path(path).read_bytes())))
    return swapped(PreTrainedConfig, _dict_from_json_file=read)
