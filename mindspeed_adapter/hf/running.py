"""A model in transformers, from a Hugging Face folder, a checkpoint or an adapter."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from mindspeed_adapter import platforms
from mindspeed_adapter.data.model_config import decode_config, reading_config
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.files import plain_config, read_json
from mindspeed_adapter.hf.source import SMALL_FILES, locate
from mindspeed_adapter.hf.tokenizer import has_tokenizer

ADAPTER = "adapter_config.json"


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", metavar="MODEL", help="a Hugging Face folder or Hub id, a checkpoint or an adapter"
    )
    add("--hf-model", help="the model that a checkpoint or an adapter came from, if it has moved")
    add("--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto")
    add("--trust-remote-code", action="store_true", help="run the model's or tokenizer's own code")


def load(args: Namespace) -> tuple[Any, Any]:
    """The model, on this platform's devices, and its tokenizer."""
    logging.disable_progress_bar()
    folder = locate(args.model, [*SMALL_FILES, "*.safetensors"])
    if (folder / ADAPTER).is_file():
        from peft import PeftModel

        base = args.hf_model or read_json(folder / ADAPTER).get("base_model_name_or_path")
        if not base:
            raise AdapterError(f"{args.model} does not name its base model. Pass --hf-model.")
        model, tokenizer = _load(locate(base, [*SMALL_FILES, "*.safetensors"]), args, folder)
        if (folder / "generation_config.json").is_file():
            model.generation_config = type(model.generation_config).from_pretrained(folder)
        return PeftModel.from_pretrained(model, str(folder)), tokenizer
    if (folder / "config.json").is_file():
        return _load(folder, args, folder)
    from mindspeed_adapter.hf.exporting import export_model

    with tempfile.TemporaryDirectory() as scratch:
        base = getattr(args, "base", None)
        export_model(folder, Path(scratch), args.hf_model, None, 5e9, base=base)
        return _load(Path(scratch), args, Path(scratch))


def _load(folder: Path, args: Namespace, home: Path) -> tuple[Any, Any]:
    """The tokenizer is that in `home`, if it has one."""
    platform, trust = platforms.current(), {"trust_remote_code": args.trust_remote_code}
    if not has_tokenizer(home := home if has_tokenizer(home) else folder):
        raise AdapterError(f"{args.model} has no tokenizer. Name a model with one as --hf-model.")
    entries = decode_config((folder / "config.json").read_bytes())
    # Quantized weights are transformers' to read.
    kept = {name: entries[name] for name in entries.keys() & {"quantization_config"}}
    options = {"dtype": args.dtype, "device_map": "cpu" if platform.name == "cpu" else "auto"}
    if entries.get("attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # transformers' default would leave the cap out.
    try:
        with reading_config(dict if args.trust_remote_code else lambda x: plain_config(x) | kept):
            config = AutoConfig.from_pretrained(folder, **trust)
            tokenizer = AutoTokenizer.from_pretrained(home, **trust)
        model, found = AutoModelForCausalLM.from_pretrained(
            folder, config=config, output_loading_info=True, **options, **trust
        )
    except (OSError, ValueError) as error:
        raise AdapterError(f"transformers cannot load {args.model}: {error}") from error
    if found["missing_keys"]:
        raise AdapterError(f"{args.model} lacks the tensor {min(found['missing_keys'])}.")
    return model.eval(), tokenizer
