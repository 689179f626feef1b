"""`PREFIX.prepared`: what prepared data was made from."""

import hashlib
import json
import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindspeed_adapter.data.disk import atomic_file
from mindspeed_adapter.data.options import RAW_FLAGS
from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.data.tokenizer import HUGGING_FACE, load_tokenizer, unwrapped
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import all_flags
from mindspeed_adapter.messages import dest_of, flag_of, logger

RECORD_VERSION = 1
INSTRUCTION_ONLY = ("map_keys", "prompt_type", "enable_thinking")


def path_of(prefix: str) -> Path:
    return Path(f"{prefix}.prepared")


def write(path: Path, made_from: dict[str, Any], outputs: list[str], report: str) -> None:
    """It comes last, and has each file's time, so it vouches for no other run's files."""
    known = {"made_from": made_from, "files": _sizes(outputs), "report": report}
    with atomic_file(path) as stream:
        stream.write(json.dumps(known, indent=2).encode())


def report_if_current(path: Path, made_from: dict[str, Any], outputs: list[str]) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        known = json.loads(path.read_bytes())
        if (known["made_from"], known["files"]) == (made_from, _sizes(outputs)):
            return known["report"]
    return None


def _sizes(outputs: list[str]) -> list[list[int]]:
    found = (os.stat(prefix + end) for prefix in outputs for end in (".bin", ".idx"))
    return [[each.st_size, each.st_mtime_ns] for each in found]


def fingerprint(
    paths: list[Path], tokenizer: Any, args: Namespace, length: int | None
) -> dict[str, Any]:
    dests = [dest_of(flag) for flag in RAW_FLAGS if flag != "--workers"]
    dests += [dest for dest in vars(args) if dest.startswith("tokenizer_") and "special" in dest]
    if args.tokenizer_type in HUGGING_FACE:
        inner = unwrapped(tokenizer)
        rules = (
            inner.backend_tokenizer.to_str() if inner.is_fast else sorted(inner.get_vocab().items())
        )
        template = PROMPT_TYPES.get(args.prompt_type) or inner.chat_template
        described = repr((rules, inner.special_tokens_map, template))
    else:
        models = filter(None, (args.tokenizer_model, args.vocab_file, args.merge_file))
        described = repr((args.tokenizer_type, tokenizer.vocab_size, *map(_digest, models)))
    return {
        "version": RECORD_VERSION,
        "vocabulary": _vocabulary(tokenizer, args),
        "data": [_digest(path) for path in paths],
        "tokenizer": hashlib.sha256(described.encode()).hexdigest(),
        "flags": {dest: getattr(args, dest) for dest in dests} | {"seq_length": length},
    }


def prepared_flags(prefix: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError):  # MindSpeed-LLM's has no record.
        return json.loads(path_of(prefix).read_bytes())["made_from"]["flags"]
    return {}


def check_prepared(prefix: str, args: Namespace) -> None:
    """Instruction data that was prepared ahead must suit the run, as far as its record tells."""
    given = {x.name: x.dest for x in all_flags() if x.name in RAW_FLAGS and x.is_set(args)}
    try:
        made_from = json.loads(path_of(prefix).read_bytes())["made_from"]
    except (OSError, ValueError):  # MindSpeed-LLM's has none.
        if given and not args.raw_data:
            logger.warning(
                f"{prefix} is prepared already, so these have no effect: {' '.join(given)}"
            )
        return
    flags = made_from["flags"]
    checked = (name for name in (*INSTRUCTION_ONLY, "max_samples") if name in given.values())
    other = [flag_of(name) for name in checked if flags[name] != getattr(args, name)]
    if made_from["vocabulary"] != _vocabulary(load_tokenizer(args), args):
        other.append("tokenizer")
    if other:
        raise AdapterError(
            f"{prefix} was prepared with another {', '.join(other)}. Name the raw data instead."
        )


def _vocabulary(tokenizer: Any, args: Namespace) -> str | None:
    if args.tokenizer_type not in HUGGING_FACE:
        return None
    tokens = sorted(unwrapped(tokenizer).get_vocab().items())
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def _digest(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error}") from error
