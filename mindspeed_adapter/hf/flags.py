"""`--hf-model` and MindSpeed's spelling of it, turned into Megatron's arguments."""

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megatron.training.arguments import add_megatron_arguments
from megatron.training.checkpointing import checkpoint_exists

from mindspeed_adapter.data.tokenizer import HUGGING_FACE, SENTENCEPIECE
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.hf.families import read_config, read_origin
from mindspeed_adapter.hf.folders import is_within
from mindspeed_adapter.hf.importing import refresh_cache
from mindspeed_adapter.hf.moe_settings import NO_YARN, ROUTING, spelled_otherwise, taken
from mindspeed_adapter.hf.options import LLAMA3_SCALING
from mindspeed_adapter.hf.settings import describe, differences, spell
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.hf.tokenizer import has_tokenizer
from mindspeed_adapter.messages import say
from mindspeed_adapter.patching.swap import swapped

# The weights still mean the same when a flag changes one of these.
TUNABLE = {
    "attention_dropout",
    "layernorm_epsilon",
    "mamba_chunk_size",
    "mamba_norm_epsilon",
    "max_position_embeddings",
    "num_layers",
    "rope_scaling_type",
    "rotary_base",
    "rotary_seq_len_interpolation_factor",
    "untie_embeddings_and_output_weights",
    "vocab_size",
    "window_attn_skip_freq",
    "window_size",
    *LLAMA3_SCALING,
    *NO_YARN,
    *ROUTING,
}
# Megatron's own would drop a tenth of the activations, and add tokens to the softmax.
DEFAULTS = {"hidden_dropout": 0.0, "make_vocab_size_divisible_by": 1}


def note_unset_flags(args: Namespace, parser: ArgumentParser) -> None:
    """Record the flags that were not typed, since a typed value may equal the default."""
    with ExitStack() as stack:
        for action in parser._actions:
            stack.enter_context(swapped(action, default=SUPPRESS))
        stack.enter_context(swapped(parser, _defaults={}))
        typed = parser.parse_known_args()[0]
    args.unset_flags = {dest: x for dest, x in vars(args).items() if dest not in typed}


def adopt_model(args: Namespace, needs_weights: bool = True) -> None:
    """Fill in what the flags leave open from the model, and check its tensors against them."""
    if getattr(args, "enable_hf2mg_convert", False):
        _translate_mindspeed(args)
    source = Source(args.hf_model)
    _check_model_type(args, source)
    _check_outputs(args, source)
    own, skipped = taken(args, source.settings), spelled_otherwise(args)
    unspelled = {dest: x for dest, x in own.items() if dest not in skipped}
    overridden = _fill(args, unspelled | DEFAULTS | dict(source.family.defaults))
    args.padded_vocab_size = args.padded_vocab_size or _padded(args, own["vocab_size"])
    run = args
    if own["num_experts"]:  # Many of their settings have several spellings.
        run = describe(vars(args), {})
        overridden = differences(run, own)
    _check_agreement(run, source, overridden)
    for dest in sorted(set(overridden) - set(DEFAULTS)):
        theirs = spell(dest, own[dest])
        say(f"{spell(dest, getattr(run, dest))} overrides the model's own ({theirs}).", args.rank)
    _adopt_tokenizer(args, source)

    needs_weights &= not (checkpoint_exists(args.load) or args.pretrained_checkpoint)
    if needs_weights:
        source.download()
    if needs_weights or source.has_weights():
        try:
            source.open(describe(vars(args), {}))
        except AdapterError as error:
            if "untie_embeddings_and_output_weights" not in overridden:
                raise
            cause = "--untie-embeddings-and-output-weights is given, and the model ties them."
            raise AdapterError(f"{cause} {error}") from error
    args.hf_origin = source.origin()
    args.hf_model = str(source.folder)  # The Hub is asked once, so its commit cannot change.
    if (dtype := args.hf_origin["dtype"]) not in ("float32", None) and not (args.bf16 or args.fp16):
        say(f"the model is {dtype}. Without --bf16, it trains in float32.", args.rank)


def adopt_checkpoint(args: Namespace, saved: Namespace) -> None:
    """`--use-checkpoint-args` knows nothing of epsilon, windows, QK norms or RoPE scaling."""
    origin = read_origin(vars(saved))
    if origin and not getattr(args, "hf_model", None):
        settings = describe(vars(saved), {})
        dests = set(read_config(origin["config"])[1])
        unset = getattr(args, "unset_flags", None)
        _fill(
            args,
            {"make_vocab_size_divisible_by": 1}
            | {d: getattr(settings, d) for d in dests if d in settings},
        )
        args.padded_vocab_size = args.padded_vocab_size or _padded(args, settings.vocab_size)
        args.hf_origin = origin
        if unset is not None:  # --pretrained-checkpoint and --load are read in turn.
            args.unset_flags = unset | {d: getattr(args, d) for d in dests if d in unset}


def keep_cache(args: Namespace) -> None:
    """`--mg-save-dir`: one rank of each file system keeps a converted copy there."""
    is_per_node = getattr(args, "no_shared_storage", False)
    if int(os.environ.get("LOCAL_RANK", 0) if is_per_node else args.rank) == 0:
        outcome = refresh_cache(Source(args.hf_model), Path(args.mg_save_dir), args)
        print(f"mindspeed_adapter: {outcome}", flush=True)


def _fill(args: Namespace, settings: dict[str, Any]) -> list[str]:
    """Set what the user did not. Returns the settings that the user gave another value."""
    unset = vars(args).pop("unset_flags", None)
    if unset is None:  # Python built the arguments, so only a value tells that it was given.
        unset = vars(add_megatron_arguments(ArgumentParser()).parse_args([]))
    for dest in settings.keys() & unset.keys():
        vars(args).setdefault(dest, unset[dest])
    overridden = []
    for dest in differences(args, settings):
        if dest in unset and getattr(args, dest) == unset[dest]:
            setattr(args, dest, settings[dest])
        else:
            overridden.append(dest)
    return overridden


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


def _padded(args: Namespace, own: int) -> int:
    multiple = max(1, args.make_vocab_size_divisible_by * args.tensor_model_parallel_size)
    return -(-max(args.vocab_size, own) // multiple) * multiple


def _check_agreement(args: Namespace, source: Source, overridden: list[str]) -> None:
    own = source.settings
    problems = [
        f"{spell(dest, getattr(args, dest))} contradicts {source.name}, whose weights need "
        f"{spell(dest, own[dest])}. Remove the flag."
        for dest in overridden
        if dest not in TUNABLE and dest not in DEFAULTS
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
                f"{spell(dest, folder)} is within the source model, which is never written to. "
                "Name a folder outside it."
            )
