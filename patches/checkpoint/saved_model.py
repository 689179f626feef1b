"""A model's options come from the flags, then the checkpoint, then the Hugging Face model."""

import sys
from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import Feature, add_defaults, beside_refusals, refusals
from mindspeed_adapter.models.config import given_options

feature = Feature("saved-model", retire="Megatron restores and compares every option of the model.")


feature.flag(
    "--use-checkpoint-args",
    "Take every option of the model from the checkpoint, as a resume does anyway. It does not "
    "replace a flag that was typed.",
)
feature.toggle(
    "--override-checkpoint-args",
    "Resume as the model of the flags, where the checkpoint's differs, as with another RoPE base.",
)


@feature.wrap(
    "megatron.training.arguments:parse_args",
    "A typed flag is the user's choice, even where it equals the parser's default.",
)
def note_typed_flags(original: Callable) -> Any:
    args = original()
    args.typed_flags = [word.partition("=")[0] for word in sys.argv[1:]]
    return args


@feature.wrap(
    "megatron.training.checkpointing:load_args_from_checkpoint",
    "It restores only part of the model's options, and replaces typed flags in silence.",
)
def restore_model_options(original: Callable, args: Any) -> Any:
    typed = {name: getattr(args, name) for name in given_options(args) if name in args}
    result = original()
    if isinstance(result, tuple):  # With nothing to load, it returns the arguments alone.
        vars(args).update(typed, saved_args=vars(result[1]))
    return result


@feature.wrap(
    "megatron.training.arguments:validate_args",
    "The model's options become arguments before anything reads those.",
)
def take_model_options(original: Callable, args: Any) -> Any:
    from mindspeed_adapter.checkpoints import saved_model
    from mindspeed_adapter.hf import flags

    add_defaults(args)
    with beside_refusals(args):
        resumed = saved_model.find_resumed(args)
        saved = vars(args).pop("saved_args", None) or resumed
        # A size that the user gives is the model's own. Megatron's rounding is only padding.
        rows = saved.get("unpadded_vocab_size") or args.padded_vocab_size
        vars(args).setdefault("unpadded_vocab_size", rows)
        if saved:
            saved_model.continue_as(args, saved, bool(resumed))
            flags.adopt_origin(args, saved)
            saved_model.take(args, saved)
        if args.hf_model or args.enable_hf2mg_convert:
            flags.adopt_model(args, needs_weights=not refusals(args))
    vars(args).pop("given_options", None)
    args = original()
    vars(args).pop("typed_flags", None)
    if resumed:
        saved_model.compare(args, resumed, resumes=not args.finetune)
    if args.mg_save_dir:
        flags.keep_cache(args)
    return args
