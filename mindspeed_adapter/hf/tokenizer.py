"""The tokenizer and the generation config, on their way in and out."""

import os
import shutil
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindspeed_adapter.data.chat import Chat
from mindspeed_adapter.data.tokenizer import (
    HUGGING_FACE,
    SENTENCEPIECE,
    require_vocabulary,
    unwrapped,
)
from mindspeed_adapter.errors import AdapterError, require_version
from mindspeed_adapter.hf.files import copy, write_json
from mindspeed_adapter.hf.source import locate
from mindspeed_adapter.messages import logger

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
)
COMPANIONS = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tokenization_*.py",
    "tokenizer_config.json",
)
GENERATION = "generation_config.json"
PROBE = "The 12 quick foxes,  naïve 狐狸:\n\tdef f(x): return x"
RECORD_VERSION = 1


@dataclass
class Found:
    """What an export knows of the tokenizer and of the source model's folder."""

    path: Path | None = None  # A folder, or a SentencePiece file.
    home: Path | None = None
    size: int | None = None
    special_ids: dict[str, Any] = field(default_factory=dict)


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARIES)


def record(args: Namespace, tokenizer: Any) -> None:
    """Check a run's tokenizer against its Hugging Face model, and note what an export needs."""
    if args.tokenizer_type in HUGGING_FACE:
        require_vocabulary(tokenizer, args.tokenizer_model)
    if getattr(args, "hf_model", None) and tokenizer.vocab_size > args.padded_vocab_size:
        raise AdapterError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, and {args.hf_model} has room for "
            f"{args.padded_vocab_size}. Use its own tokenizer or, if tokens were added to that, "
            f"pass --vocab-size {tokenizer.vocab_size}."
        )
    known = (getattr(args, "unpadded_vocab_size", None), args.vocab_size, tokenizer.vocab_size)
    args.unpadded_vocab_size = max(filter(None, known))
    path = args.tokenizer_model
    args.tokenizer_record = {
        "version": RECORD_VERSION,
        "path": os.path.abspath(path) if path and os.path.exists(path) else path,
        "size": tokenizer.vocab_size,
        "eod": _token(tokenizer, "eod"),
        "bos": _token(tokenizer, "bos_id"),
    }
    if getattr(args, "is_instruction_dataset", False) and args.tokenizer_type in HUGGING_FACE:
        with suppress(AdapterError):  # Data that was prepared ahead needs no template.
            chat = Chat(unwrapped(tokenizer), args.prompt_type, None)
            args.tokenizer_record["answer_ends"] = chat.end_ids


def _token(tokenizer: Any, name: str) -> int | None:
    with suppress(AttributeError, NotImplementedError):  # Not every kind has every token.
        value = getattr(tokenizer, name)
        return value if isinstance(value, int) and value >= 0 else None
    return None


def find(arguments: dict[str, Any], homes: list[str], prefer_home: bool) -> Found:
    """The tokenizer that the run used or, failing that, the source model's."""
    noted = arguments.get("tokenizer_record") or {}
    require_version(noted, RECORD_VERSION)
    found = Found(home=next(filter(None, map(_folder, homes)), None), size=noted.get("size"))
    if noted:
        found.special_ids = {"bos_token_id": noted["bos"], "eos_token_id": noted["eod"]}
    kind = arguments.get("tokenizer_type")
    name = noted.get("path") or arguments.get("tokenizer_name_or_path")
    used = None
    if kind in HUGGING_FACE and (name := name or arguments.get("tokenizer_model")):
        used = _folder(name) if noted else Path(name)  # A relative path is not for the Hub.
    elif kind in SENTENCEPIECE and (name := noted.get("path") or arguments.get("tokenizer_model")):
        used = Path(name)
        if used.name == "tokenizer.model" and (used.parent / "tokenizer_config.json").is_file():
            used = used.parent
    for path in (found.home, used) if prefer_home else (used, found.home):
        if path and (path.is_file() or has_tokenizer(path)):
            found.path = path
            break
    return found


def write(found: Found, folder: Path) -> None:
    if found.home:
        copy(found.home, folder, GENERATION)
    if found.path and found.path.is_dir():
        copy(found.path, folder, *VOCABULARIES, *COMPANIONS)
    elif not (found.path and _write_sentencepiece(found.path, folder)):
        logger.warning(
            "The export has no tokenizer that transformers loads. To add one, name a model that "
            "has it with --hf-model, or copy its files in."
        )


def _write_sentencepiece(model: Path, folder: Path) -> bool:
    """Describe the file as a Llama tokenizer, if transformers then gives the ids it gives."""
    from sentencepiece import SentencePieceProcessor
    from transformers import AutoTokenizer

    shutil.copyfile(model, folder / "tokenizer.model")
    entries = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}  # As in training.
    write_json(folder / "tokenizer_config.json", entries)
    with suppress(Exception):  # Each library has its own types for a file that it cannot use.
        theirs = AutoTokenizer.from_pretrained(folder).encode(PROBE, add_special_tokens=False)
        if theirs == SentencePieceProcessor(model_file=str(model)).encode(PROBE):
            return True
    (folder / "tokenizer_config.json").unlink()
    (folder / "tokenizer.model").unlink()
    return False


def _folder(name: str) -> Path | None:
    with suppress(AdapterError):
        return locate(name)
    return None
