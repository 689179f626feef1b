"""The tokenizer flags, read the same way by data preparation and by training."""

import hashlib
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspeed_adapter.data.disk import locked, publish
from mindspeed_adapter.data.model_config import reading_config
from mindspeed_adapter.errors import AdapterError

OF_MINDSPEED = ("PretrainedFromHF", "MagistralTokenizer")
HUGGING_FACE = ("PretrainedFromHF", "HuggingFaceTokenizer")
SENTENCEPIECE = ("Llama2Tokenizer", "GPTSentencePieceTokenizer", "SentencePieceTokenizer")


def translate_tokenizer_flags(args: Namespace) -> None:
    """Map MindSpeed's tokenizer flags onto Megatron's, in place, and check the path they name.

    Calling it again changes nothing.
    """
    kind, model = args.tokenizer_type, args.tokenizer_model
    name = getattr(args, "tokenizer_name_or_path", None)
    if getattr(args, "tokenizer_not_use_fast", False):
        args.tokenizer_hf_no_use_fast = True

    # Recipes often name both a model's folder and the tokenizer.model inside it.
    if name and model and Path(name).absolute() not in _self_and_parent(model):
        raise AdapterError(
            f"--tokenizer-name-or-path {name} and --tokenizer-model {model} name different "
            "tokenizers. Give one of them."
        )
    if kind == "MagistralTokenizer":
        args.tokenizer_type, args.tokenizer_name_or_path = "HuggingFaceTokenizer", None
        args.tokenizer_model = _convert_tekken(Path(model or name or ""))
    elif kind in HUGGING_FACE or (kind is None and name):
        _check_hugging_face(name or model, getattr(args, "trust_remote_code", False))
        args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", name or model
    elif name and not model:
        raise AdapterError(
            f"--tokenizer-type {kind} does not read --tokenizer-name-or-path. Use "
            "--tokenizer-type PretrainedFromHF, or name a model file with --tokenizer-model."
        )
    elif kind in SENTENCEPIECE and not (model and Path(model).is_file()):
        raise AdapterError(
            f"--tokenizer-type {kind} needs a SentencePiece file, usually tokenizer.model, as "
            "--tokenizer-model" + (f"; {model} is not a file." if model else ".")
        )


def load_tokenizer(args: Namespace, *config_reader: Callable) -> Any:
    """Build the tokenizer that training builds from the same flags, with no model around it."""
    from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

    translate_tokenizer_flags(args)
    try:
        with reading_config(*config_reader):
            # Padding the vocabulary needs a parallel layout, and changes no token.
            tokenizer = build_tokenizer(Namespace(**{**vars(args), "pad_vocab_size": False}))
    except Exception as error:  # Each library has its own types for an unusable file.
        source = f" from {args.tokenizer_model}" if args.tokenizer_model else ""
        raise AdapterError(f"cannot load {args.tokenizer_type}{source}: {error}") from error
    if args.tokenizer_type in HUGGING_FACE:
        require_vocabulary(tokenizer, args.tokenizer_model)
        # Documents are split into sequences later, so a warning about their length is untrue.
        unwrapped(tokenizer).model_max_length = sys.maxsize
    return tokenizer


def unwrapped(tokenizer: Any) -> Any:
    """transformers' own tokenizer, inside one that Megatron has built from it."""
    return tokenizer._tokenizer.tokenizer


def require_vocabulary(tokenizer: Any, name: str) -> None:
    """Given only a model's config, transformers makes up a tokenizer that drops all text."""
    inner = unwrapped(tokenizer)
    if inner.vocab_size <= len(inner.all_special_tokens):
        raise AdapterError(
            f"{name} has no vocabulary. Copy the model's tokenizer.json or tokenizer.model into it."
        )


def end_of_document(tokenizer: Any) -> int:
    """The id that `--append-eod` appends."""
    if tokenizer.eod is None or tokenizer.eod < 0:
        raise AdapterError(
            "--append-eod needs an end-of-text token, and this tokenizer has none. Give it one "
            "(eos_token in tokenizer_config.json), or drop the flag."
        )
    return tokenizer.eod


def _convert_tekken(path: Path) -> str:
    """Returns a folder in the Hub's cache of assets, with the same tokenizer for transformers."""
    from huggingface_hub import cached_assets_path
    from transformers.integrations.mistral import convert_tekken_tokenizer

    path = path / "tekken.json" if path.is_dir() else path
    try:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        home = cached_assets_path("mindspeed_adapter", "tekken")
        with locked(home / ".lock"), tempfile.TemporaryDirectory(dir=home) as staging:
            if not (home / digest).exists():
                convert_tekken_tokenizer(str(path)).save_pretrained(Path(staging, digest))
                publish([Path(staging, digest)], home)
    except (OSError, ValueError, KeyError, TypeError, ImportError) as error:
        raise AdapterError(
            f"--tokenizer-type MagistralTokenizer needs a tekken.json as --tokenizer-model: {error}"
        ) from error
    return str(home / digest)


def _self_and_parent(path: str) -> tuple[Path, Path]:
    return Path(path).absolute(), Path(path).absolute().parent


def _check_hugging_face(name: str | None, trusted: bool) -> None:
    if not name:
        raise AdapterError(
            "a Hugging Face tokenizer needs --tokenizer-name-or-path, a folder or a Hub name. For "
            "a SentencePiece file, use --tokenizer-type Llama2Tokenizer --tokenizer-model FILE."
        )
    path = Path(name)
    if path.is_file():
        raise AdapterError(
            f"{name} is a file, and a Hugging Face tokenizer is a folder. Name the folder or, for "
            "a SentencePiece file, use --tokenizer-type Llama2Tokenizer --tokenizer-model FILE."
        )
    # A Hub name is `name` or `owner/name`. Anything else need not wait for the network.
    if not path.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise AdapterError(f"the tokenizer folder {name} does not exist.")

    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    try:
        classes = get_tokenizer_config(name).get("auto_map", {})
    except (OSError, ValueError) as error:
        raise AdapterError(f"cannot read the tokenizer {name}: {error}") from error
    # Left alone, transformers may put a built-in class in its place, which can give other ids.
    if not trusted and (isinstance(classes, list) or "AutoTokenizer" in classes):
        raise AdapterError(
            f"the tokenizer {name} ships its own Python code. Read that code, then pass "
            "--trust-remote-code to run it."
        )
