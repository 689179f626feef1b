"""`--hf-model` and MindSpeed's spelling of it, turned into Megatron's arguments."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from megatron.training.checkpointing import checkpoint_exists

from mindspeed_adapter.data.tokenizer import HUGGING_FACE, SENTENCEPIECE
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.features import WITHOUT_TE
from mindspeed_adapter.hf.config import read_origin
from mindspeed_adapter.hf.folders import is_within
from mindspeed_adapter.hf.importing import refresh_cache
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.hf.tokenizer import has_tokenizer
from mindspeed_adapter.messages import flag_of, log_rank_0, logger
from mindspeed_adapter.models.config import BY_LAYER, OPTIONS, differences, fill, spell
from mindspeed_adapter.models.describe import describe, layer_pattern

# Megatron's own would drop a tenth of the activations, and add tokens to the softmax.
RUN_DEFAULTS = {"hidden_dropout": 0.0, "make_vocab_size_divisible_by": 1}


def adopt_model(args: Namespace, needs_weights: bool = True) -> None:
    """Fill in what the flags leave open from the model, and check its tensors against them."""
    if args.enable_hf2mg_convert:
        _translate_mindspeed(args)
    source = Source(args.hf_model)
    _check_model_type(args, source)
    _check_outputs(args, source)
    own = _asked_for(args, source.options)
    fill(args, own | RUN_DEFAULTS)
    if WITHOUT_TE.holds():  # Otherwise a run with no spec has Transformer Engine's layers.
        args.spec = args.spec or [source.family.spec, "layer_spec"]
    pad_vocabulary(args, own["vocab_size"])
    run = describe(vars(args))
    overridden = differences(run, own)
    _check_agreement(run, source, overridden)
    for name in overridden:
        theirs = spell(name, own[name])
        log_rank_0(f"{spell(name, getattr(run, name))} overrides the model's own ({theirs}).")
    _adopt_tokenizer(args, source)

    needs_weights &= not (checkpoint_exists(args.load) or args.pretrained_checkpoint)
    if needs_weights or args.lora_target_modules:  # A checkpoint may have only adapters.
        source.download()
    if needs_weights or source.has_weights():
        try:
            source.open(describe(vars(args)))
        except AdapterError as error:
            if "untie_embeddings_and_output_weights" not in overridden:
                raise
            cause = "--untie-embeddings-and-output-weights is given, and the model ties them."
            raise AdapterError(f"{cause} {error}") from error
    args.hf_origin = source.origin()
    args.hf_model = str(source.folder)  # The Hub is asked once, so its commit cannot change.
    if (dtype := args.hf_origin["dtype"]) not in ("float32", None) and not (args.bf16 or args.fp16):
        log_rank_0(f"the model is {dtype}. Without --bf16, it trains in float32.")


def _asked_for(args: Namespace, options: dict[str, Any]) -> dict[str, Any]:
    """The part of a model that `--num-layers` and `--mtp-num-layers` ask for."""
    layers, depths = args.num_layers, min(args.mtp_num_layers or 0, options["mtp_num_layers"] or 0)
    part: dict[str, Any] = {"mtp_num_layers": depths or None}
    if isinstance(pattern := options["moe_layer_freq"], list):
        part["moe_layer_freq"] = layer_pattern(pattern[:layers])
    if isinstance(pattern := options["window_attn_skip_freq"], list):
        part["window_attn_skip_freq"] = None if all(pattern[:layers]) else pattern[:layers]
    for name in (*BY_LAYER, "hybrid_layer_pattern"):
        part[name] = options[name] and options[name][:layers]
    cut = describe(options | part | {"num_layers": layers or options["num_layers"]})
    part["n_hash_layers"] = min(options["n_hash_layers"], cut.num_layers)
    return options | part | {name: getattr(cut, name) for name in BY_LAYER}


def keep_cache(args: Namespace) -> None:
    """`--mg-save-dir`: one rank of each file system keeps a converted copy there."""
    if int(os.environ.get("LOCAL_RANK", 0) if args.no_shared_storage else args.rank) == 0:
        logger.warning(refresh_cache(Source(args.hf_model), Path(args.mg_save_dir), args))


def _adopt_tokenizer(args: Namespace, source: Source) -> None:
    if args.tokenizer_model or getattr(args, "tokenizer_name_or_path", None) or args.vocab_file:
        return
    if args.tokenizer_type in SENTENCEPIECE:
        args.tokenizer_model = str(source.folder / "tokenizer.model")
    elif args.tokenizer_type in (None, *HUGGING_FACE):
        if not has_tokenizer(source.folder):
            raise AdapterError(
                f"{source.name} has no tokenizer files. Name a tokenizer with "
                "--tokenizer-name-or-path, or pass --tokenizer-type NullTokenizer."
            )
        args.tokenizer_type, args.tokenizer_model = "HuggingFaceTokenizer", str(source.folder)


def pad_vocabulary(args: Namespace, own: int) -> None:
    multiple = max(1, args.make_vocab_size_divisible_by * args.tensor_model_parallel_size)
    args.unpadded_vocab_size = max(args.vocab_size or 0, own)
    rows = -(-args.unpadded_vocab_size // multiple) * multiple
    args.padded_vocab_size = args.padded_vocab_size or rows


def _check_agreement(args: Namespace, source: Source, overridden: list[str]) -> None:
    own = source.options
    problems = [
        f"{spell(dest, getattr(args, dest))} contradicts {source.name}, whose weights need "
        f"{spell(dest, own[dest])}. Remove the flag."
        for dest in overridden
        if OPTIONS[dest].kind == "weights"
    ]
    if args.num_layers > own["num_layers"]:
        problems.append(
            f"--num-layers {args.num_layers} contradicts {source.name}, which has only "
            f"{own['num_layers']}. Pass that many or fewer."
        )
    if args.padded_vocab_size < own["vocab_size"]:
        problems.append(
            f"--padded-vocab-size {args.padded_vocab_size} contradicts {source.name}, which has "
            f"{own['vocab_size']} tokens. Remove the flag."
        )
    raise_problems(problems)


def _check_model_type(args: Namespace, source: Source) -> None:
    names = (source.family.model_type, *source.family.aliases)
    if (given := getattr(args, "model_type_hf", None)) not in (None, *names):
        raise AdapterError(
            f"--model-type-hf {given} contradicts {source.name}, which is a {names[0]} model. "
            f"Remove the flag, or pass one of: {', '.join(names)}."
        )


def _translate_mindspeed(args: Namespace) -> None:
    if getattr(args, "hf_model", None) or not args.load:
        raise AdapterError(
            "--enable-hf2mg-convert takes its Hugging Face folder from --load. Pass --load, or "
            "else --hf-model with neither."
        )
    if checkpoint_exists(args.load) and not Path(args.load, "config.json").exists():
        raise AdapterError(
            f"--load {args.load} is a Megatron checkpoint already. Remove --enable-hf2mg-convert."
        )
    args.hf_model, args.load = args.load, None


def _check_outputs(args: Namespace, source: Source) -> None:
    for dest in ("mg_save_dir", "save"):
        if (folder := getattr(args, dest, None)) and is_within(folder, source.folder):
            raise AdapterError(
                f"{flag_of(dest)} {folder} is within the source model, which is never written to. "
                "Name a folder outside it."
            )


def adopt_origin(args: Namespace, saved: dict[str, Any]) -> None:
    """A checkpoint that came from a Hugging Face model has that model's vocabulary."""
    if read_origin(saved) and not args.hf_model:
        fill(args, {name: saved.get(name, x) for name, x in RUN_DEFAULTS.items()})
        pad_vocabulary(args, saved["vocab_size"])
