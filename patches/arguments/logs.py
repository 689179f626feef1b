"""A log that is short and true."""

import argparse
import logging
import warnings
from collections.abc import Callable
from typing import Any

from mindspeed_adapter import __version__, platforms
from mindspeed_adapter.features import OFF_CUDA, ON_CPU, Feature, all_flags
from mindspeed_adapter.messages import drop_records
from mindspeed_adapter.patches.releases import megatron_version
from mindspeed_adapter.patching.registry import PATCHES

feature = Feature("logs", is_stock=True)

UNTRUE = (
    r"Transformer Engine and Apex are not installed",
    r"Apex is not installed",
    r"Only transformer-engine\S* supports MoE experts",
    r"SequentialMLP is deprecated",
    r"absl\.logging is not installed",
)
# About things that the user did not ask for, and cannot change.
NOT_THE_USERS = (
    r"Overriding default arguments for tokenizer_type",
    r"Could not determine rank from torch\.distributed",
    r"MimoModelConfig is experimental",
    r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprecated",
)
CALLERS = r"megatron\.|torch\.distributed\.|mindspeed_adapter\."
UNTRUE_OFF_CUDA = (r".*set the environment variable CUDA_DEVICE_MAX_CONNECTIONS",)

feature.flag("--logging-level", "At 10 or below, every argument is printed, not only those set.")


@feature.wrap(
    "megatron.core",
    "Drop the warnings that the adapter makes untrue.",
    retire="Megatron warns only when a fallback is used.",
    runs="before-import",
)
def drop_untrue_warnings() -> None:
    for message in UNTRUE + NOT_THE_USERS + (UNTRUE_OFF_CUDA if OFF_CUDA.holds() else ()):
        warnings.filterwarnings("ignore", message, module=CALLERS)
    if OFF_CUDA.holds():
        drop_records("torch.utils.cpp_extension", "No CUDA runtime is found")
    if ON_CPU.holds():
        drop_records("megatron.core.tensor_parallel.random", "CPU RNG state changed")


@feature.wrap(
    "megatron.training.arguments:_print_args",
    "Print the arguments that differ from their defaults, not 900 lines, and then a summary.",
    retire="Megatron has a short form.",
)
def print_summary(original: Callable, args: argparse.Namespace) -> None:
    import torch
    from megatron.training import print_rank_0
    from megatron.training.arguments import add_megatron_arguments

    if args.rank:  # It prints on the first rank alone.
        return original()
    shown = vars(args)
    if args.logging_level is None or args.logging_level > logging.DEBUG:
        defaults = vars(add_megatron_arguments(argparse.ArgumentParser()).parse_args([]))
        # What validation derives has no default, and says nothing while it is 0, False or empty.
        shown = {n: x for n, x in shown.items() if (x != defaults[n] if n in defaults else x)}
    original(args=argparse.Namespace(**shown))

    platform = platforms.current()
    ours = [flag for flag in all_flags() if flag.parsing and flag.status == "implemented"]
    given = ((flag, x) for flag in ours if (x := getattr(args, flag.dest)))
    active = [flag.name[2:] for flag, x in given if x is True or x != flag.default]
    versions = f"megatron-core {megatron_version()}, torch {torch.__version__}"
    if platform.name == "npu":
        versions += f", torch_npu {__import__('torch_npu').__version__}"
    print_rank_0(
        f"mindspeed_adapter {__version__}: {versions}\n"
        f"  platform: {platform.name} over {platform.backend} ({platform.why})\n"
        f"  patches:  {sum(patch.applied for patch in PATCHES)} applied\n"
        f"  features: {', '.join(active) or 'none'}"
    )


@feature.wrap(
    "megatron.training.training:training_log",
    "It does not reset its totals after a run's first step, so the next line averages two.",
    retire="Megatron resets whenever the interval ends.",
)
def reset_after_first_step(original: Callable, iteration: int, is_first_iteration: bool) -> Any:
    from megatron.training import get_args

    ends_interval = iteration % get_args().log_interval == 0
    return original(is_first_iteration=is_first_iteration and not ends_interval)
