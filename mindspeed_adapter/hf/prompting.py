"""An export tokenizes, prompts and stops as its run did, whichever engine loads it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from mindspeed_adapter.data.chat import Chat
from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.files import read_json, write_json
from mindspeed_adapter.messages import logger

PROBE = "It's  12 quick foxes,   3456 naïve 狐狸:\n\n\tdef f(x):\r\n    return x  # e\u0301 "


def follow_training(folder: Path, arguments: dict[str, Any], config: dict[str, Any]) -> None:
    """Edit the tokenizer and the generation config in `folder`, and the model's `config`."""
    if not (path := folder / "tokenizer_config.json").is_file():
        return
    entries, tokenizer = read_json(path), None
    if not entries.get("auto_map"):  # An export runs no code of a tokenizer's.
        with suppress(Exception):  # Each library has its own types for a file that it cannot use.
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer is not None and tokenizer.is_fast:
        _store_rules(tokenizer.backend_tokenizer, folder / "tokenizer.json")
    if not arguments.get("is_instruction_dataset"):
        return
    before, thinking = dict(entries), arguments.get("enable_thinking")
    template = PROMPT_TYPES.get(arguments.get("prompt_type") or "")
    own = template or getattr(tokenizer, "chat_template", None)
    if thinking is not None and isinstance(own, str) and "enable_thinking" in own:
        template = f"{{%- set enable_thinking = enable_thinking | default({thinking}) -%}}{own}"
    if template:
        for old in (*folder.glob("chat_template.*"), *folder.glob("additional_chat_templates/*")):
            old.unlink()
        (folder / "chat_template.jinja").write_text(template, "utf-8")
        entries.pop("chat_template", None)
    _stop_as_trained(folder, tokenizer, arguments, config)
    if entries != before:
        write_json(path, entries)


def _store_rules(used: Any, path: Path) -> None:
    """transformers may rebuild a tokenizer's rules from its class. Other engines read the file."""
    if not path.is_file():
        return
    stored = Tokenizer.from_file(str(path))
    if any(stored.encode(x).ids != used.encode(x).ids for x in (PROBE, f" {PROBE}")):
        used.save(str(path))


def _stop_as_trained(folder: Path, tokenizer: Any, arguments: dict, config: dict) -> None:
    """A base model stops at the end of a document, and its answers were taught another token."""
    ends = (arguments.get("tokenizer_record") or {}).get("answer_ends")
    if not ends and tokenizer is not None:
        with suppress(AdapterError):
            ends = Chat(tokenizer, arguments.get("prompt_type"), None).end_ids
    if not ends:
        logger.warning("Nothing tells which token ended the answers. Check eos_token_id.")
        return
    path = folder / "generation_config.json"
    generation = json.loads(path.read_bytes()) if path.is_file() else {}
    known = generation.get("eos_token_id", config.get("eos_token_id"))
    known = known if isinstance(known, list) else [known] * (known is not None)
    if not set(ends) <= set(known):
        config["eos_token_id"] = list(dict.fromkeys([*ends, *known]))
        write_json(path, generation | {"eos_token_id": config["eos_token_id"]})
