"""Loading takes MindSpeed-LLM's checkpoints, and is complete or fails with the reason."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import WITHOUT_TE, Feature
from mindspeed_adapter.patching.swap import swapped

feature = Feature("checkpoint-load")

MODULE = "megatron.training.checkpointing"
OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
RESPELT = "It does not find its buffers in a checkpoint of another release."

feature.flag("--ckpt-format", "The format to save in. `--load` takes `torch` and `torch_dist`.")
feature.flag(
    "--exit-on-missing-checkpoint",
    "No checkpoint in `--load` is an error, with status 1. A Hugging Face model stands in for one "
    "when `--load` names it, or is also the `--save` folder.",
)
feature.flag(
    "--dist-ckpt-strictness",
    "In both formats, a missing weight is always an error. An unused one is too, except with "
    "`log_all` or `ignore_all`.",
)


@feature.translate
def record_the_layers(args: Namespace) -> None:
    # The arguments are saved, and this also marks a checkpoint as the adapter's.
    args.without_te = WITHOUT_TE.holds()


@feature.wrap(
    f"{MODULE}:_load_base_checkpoint",
    "It cannot unpickle the files of MindSpeed-LLM, and exits with status 0 when a file is bad.",
)
def read_older_pickles(original: Callable) -> Any:
    from mindspeed_adapter.checkpoints.loading import read_safely

    return read_safely(original)


@feature.wrap(
    f"{MODULE}:load_args_from_checkpoint",
    "It reads before the checkpoint is checked, so a damaged file ends in a traceback.",
)
def name_the_damage(original: Callable, args: Namespace, load_arg: str) -> Any:
    from mindspeed_adapter.checkpoints.locate import reading_alone

    root = getattr(args, load_arg)
    # With another source of weights, the load itself decides whether a checkpoint is missing.
    sources = ("pretrained_checkpoint", "hf_model", "enable_hf2mg_convert")
    is_required = args.exit_on_missing_checkpoint and not any(map(vars(args).get, sources))
    if not root or args.enable_msc:
        return original()
    with (
        reading_alone(args, Path(root), is_required),
        swapped(args, exit_on_missing_checkpoint=False),
    ):
        return original()


@feature.wrap(
    f"{MODULE}:check_checkpoint_args",
    "A flag that contradicts the checkpoint is the user's to fix.",
)
def explain_contradiction(original: Callable) -> None:
    try:
        original()
    except AssertionError as error:
        raise AdapterError(f"{error} Pass the flags that it was saved with.") from error


@feature.wrap(
    f"{MODULE}:load_checkpoint",
    "It retries a failed load with strict=False, which leaves weights random, and each node "
    "decides alone whether there is a checkpoint.",
)
def load_whole_or_fail(
    original: Callable, ddp_model: Any, strict: bool, load_arg: str = "load", load_dir: Any = None
) -> Any:
    from mindspeed_adapter.checkpoints.loading import load_checked

    return load_checked(original, ddp_model, strict, load_arg, load_dir)


@feature.wrap(f"{OPTIMIZER}.load_parameter_state_from_dp_zero", RESPELT)
@feature.wrap(f"{OPTIMIZER}.load_parameter_state_from_dp_reshardable", RESPELT)
def take_any_buffer_keys(original: Callable, self: Any, state_dict: Any) -> None:
    from mindspeed_adapter.checkpoints.state_keys import rename_buffers

    if state_dict:
        rename_buffers(state_dict, self.gbuf_ranges)
    original()
