"""Every feature's flags reach Megatron's parser, its validation and its config classes."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from mindspeed_adapter.errors import PatchError, naming_refusals, raise_problems
from mindspeed_adapter.features import (
    Feature,
    add_defaults,
    all_flags,
    beside_refusals,
    features,
    refusals,
)
from mindspeed_adapter.frameworks import take_options
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.patches.order import turn
from mindspeed_adapter.patching.fields import add_fields, change_defaults
from mindspeed_adapter.patching.linked import link

feature = Feature("arguments", retire="Megatron has a plug-in interface for flags.", is_stock=True)

CONFIG = "megatron.core.transformer.transformer_config"
FIELDS = "The adapter's options are fields of the config, so Python callers can set them."
REPATCHED = "A framework hands MindSpeed's options to `repatch`, and builds the config itself."
# Megatron divides by these, some only after the first step.
POSITIVE = """
    num_layers hidden_size num_attention_heads seq_length
    micro_batch_size log_interval eval_interval
""".split()  # noqa: SIM905
# What transformers, LLaMA-Factory and ms-swift call some flags.
ELSEWHERE = {
    f"--{theirs}": f"--{ours}"
    for ours, names in {
        "hf-model": "model model-name-or-path",
        "data-path": "dataset dataset-name train-file",
        "seq-length": "cutoff-len max-length max-seq-length",
        "lr": "learning-rate",
        "lr-decay-style": "lr-scheduler-type",
        "lr-warmup-fraction": "warmup-ratio",
        "lr-warmup-iters": "warmup-steps",
        "num-train-epochs": "epochs num-epochs",
        "train-iters": "max-steps",
        "micro-batch-size": "per-device-train-batch-size",
        "global-batch-size": "gradient-accumulation-steps",
        "clip-grad": "max-grad-norm",
        "lora-r": "lora-rank",
        "lora-target-modules": "lora-target target-modules finetuning-type train-type tuner-type",
        "dpo-beta": "beta pref-beta",
        "dpo-loss-type": "pref-loss",
        "prompt-type": "template",
        "neat-pack": "packing neat-packing",
        "split": "val-size split-dataset-ratio",
        "save": "output-dir",
        "load": "resume-from-checkpoint",
        "save-interval": "save-steps",
        "log-interval": "logging-steps",
        "eval-interval": "eval-steps",
        "recompute-granularity": "gradient-checkpointing",
    }.items()
    for theirs in names.split()
}

feature.flag("--eval-interval", "If it is left out, evaluation runs only at the end.")


@feature.translate
def evaluate_only_at_the_end(args: argparse.Namespace) -> None:
    if args.eval_interval is None:
        args.eval_interval = 10**9


@feature.check
def check_sizes(args: argparse.Namespace) -> Iterator[str]:
    for dest in POSITIVE:
        if (value := getattr(args, dest)) is not None and value < 1:
            yield f"{flag_of(dest)} is {value}. It must be at least 1."


@feature.wrap(
    "megatron.training.arguments:add_megatron_arguments", "Add the adapter's flags, in any script."
)
def add_flags(original: Callable, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser = original(parser=parser)
    group = parser.add_argument_group("mindspeed_adapter", conflict_handler="resolve")
    shadowed = {name for each in features() for name in each.shadows}
    for flag in (flag for flag in all_flags() if flag.parsing):
        if flag.name in parser._option_string_actions and flag.name not in shadowed:
            raise PatchError(f"Megatron has a {flag.name} too. Install a supported release.")
        group.add_argument(flag.name, help=flag.note, **flag.parsing or {})
    for each in features():
        parser.set_defaults(**each.defaults)
    for action in parser._actions:
        # One of Megatron's help texts has a bare percent sign, which makes --help crash.
        if isinstance(action.help, str):
            action.help = re.sub(r"%%|%(?!\()", "%%", action.help)
    vars(parser)["error"] = partial(_exit_with_hints, parser)
    return parser


def _exit_with_hints(parser: argparse.ArgumentParser, message: str) -> NoReturn:
    """argparse would print a thousand flags above the one line that matters."""
    hints = ""
    if message.startswith("unrecognized"):
        for word in message.split():
            known = list(parser._option_string_actions) if word.startswith("-") else []
            other = ELSEWHERE.get(word.partition("=")[0].rstrip(".").replace("_", "-"))
            for near in (
                [other] if other else difflib.get_close_matches(word, known, n=1, cutoff=0.8)
            ):
                hints += f" Did you mean {near}?"
    # Parsing has stopped, so only the words tell which refused flags there are.
    line = " ".join(["", *sys.argv[1:], ""]).replace("=", " ")
    if refused := [
        flag.name
        for flag in all_flags()
        if flag.status == "refused" and f" {flag.name} " in line
        if f" {flag.name} {flag.default} " not in line
    ]:
        hints += f" Also refused: {', '.join(refused)}. `mindspeed-adapter flags` says why."
    parser.exit(2, f"{parser.prog}: error: {message}.{hints} --help lists the flags.\n")


@feature.wrap(
    "megatron.training.argument_utils:ArgumentGroupFactory.__init__",
    "It makes a flag of every config field, and the adapter's fields have theirs already.",
)
def exclude_our_fields(original: Callable, exclude: list[str] | None) -> None:
    ours = [flag.dest for flag in all_flags() if flag.config]
    original(exclude=[*(exclude or ()), *ours])


@feature.wrap(
    "megatron.training.arguments:validate_args",
    "Map MindSpeed's flags to upstream's, and report every problem at once, before any work.",
)
def translate_and_check(original: Callable, args: Any) -> Any:
    add_defaults(args)
    with beside_refusals(args):
        for translate in sorted((x for each in features() for x in each.translators), key=turn):
            translate(args)
        problems = [text for each in features() for check in each.checks for text in check(args)]
    raise_problems(refusals(args) + problems)
    return original()


@feature.wrap(
    "megatron.training.arguments:parse_and_validate_args",
    "An error that only one node can see, such as a missing file, must end every node.",
    retire="Megatron validates after its ranks have met.",
)
def fail_together(original: Callable) -> Any:
    from megatron.training.argument_utils import core_transformer_config_from_args

    from mindspeed_adapter.parallel.startup import shared_verdict

    with shared_verdict(), naming_refusals():
        parsed = original()
        core_transformer_config_from_args(parsed)  # Its checks belong to start-up too.
    return parsed


@feature.wrap(
    "megatron.training.argument_utils:pretrain_cfg_container_from_args",
    "Megatron reads a setting from the arguments or from this copy, so an edit must reach both.",
    retire="Megatron reads each setting from one place.",
)
def link_run_config(original: Callable, args: Any) -> Any:
    link(args, config := original())
    return config


@feature.wrap(f"{CONFIG}:TransformerConfig", FIELDS, runs="import")
@feature.wrap("megatron.core.optimizer.optimizer_config:OptimizerConfig", FIELDS, runs="import")
def extend_config(cls: type) -> None:
    kind = "optimizer" if cls.__name__ == "OptimizerConfig" else "model"
    add_fields(cls, {flag.dest: flag.default for flag in all_flags() if flag.config == kind})
    for each in features():
        change_defaults(cls, each.defaults)


@feature.wrap(f"{CONFIG}:TransformerConfig.__post_init__", REPATCHED)
@feature.wrap("megatron.core.optimizer.optimizer_config:OptimizerConfig.__post_init__", REPATCHED)
def take_repatched_options(original: Callable, self: Any) -> None:
    take_options(self)
    original()


@feature.wrap(
    f"{CONFIG}:TransformerConfig.__post_init__",
    "Check the adapter's options however the config was made.",
)
def check_config(original: Callable, self: Any) -> None:
    raise_problems([text for f in features() for check in f.config_checks for text in check(self)])
    original()
