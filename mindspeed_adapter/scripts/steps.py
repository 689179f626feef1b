"""What each process of a trial does."""

import json
import math
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from megatron.training import training

from mindspeed_adapter.data import pairs
from mindspeed_adapter.data.conversations import TEXT_HANDLER
from mindspeed_adapter.data.preparation import Preparation
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.importing import import_model
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.planner.flags import validate
from mindspeed_adapter.scripts.files import write_model
from mindspeed_adapter.scripts.flags import MAINS, STEPS, Flags, as_words
from mindspeed_adapter.training import gpt

ABOUT_CHECKPOINTS = "load finetune exit-on-missing-checkpoint no-save-optim no-save-rng"


def check(flags: Flags) -> None:
    """Validate the flags as `plan` does."""
    validate(as_words(flags))


def supply(flags: Flags) -> None:
    """Write the data and the model, and the flags to train with, in the working folder."""
    args = validate(as_words(flags))
    kind = Path(*flags.get("data-path", ())).stem
    is_text = kind == "text"
    # Unless its handler reads such raw files, a script's data has been prepared.
    handled = {None: None, TEXT_HANDLER: "text"} | dict.fromkeys(pairs.HANDLERS, "pairs")
    if kind and kind != handled.get(args.handler_name, "instructions"):
        args.handler_name, args.append_eod = None, is_text
        job = Preparation(flags["data-path"][0], "data", args)
        job.refresh(None if is_text else args.seq_length)
        flags["data-path"] = job.outputs if is_text else ["data"]
    if flags.keys() & {"load", "hf-cfg-dir"}:
        _supply_model(args, flags)
    Path("flags.json").write_text(json.dumps(flags))


def _supply_model(args: Namespace, flags: Flags) -> None:
    is_converted = "enable-hf2mg-convert" in flags
    try:
        write_model(args, flags, Path("model"))
    except AdapterError as error:
        if is_converted:
            raise
        return print(error)  # Its users can only have checkpoints of their own.
    if is_converted:
        shutil.copytree("model", "load")
    elif "load" in flags:
        import_model("model", Path("load"), args.mtp_num_layers or 0)


def save_one_step(launcher: str, flags: Flags) -> None:
    """Write `--load` by a run of the same flags."""
    own = {name: x for name, x in flags.items() if name not in ABOUT_CHECKPOINTS.split()}
    sys.argv = [launcher, *as_words(own | {"save": ["load"], "exit-interval": ["1"]})]
    try:
        getattr(gpt, MAINS[launcher])()
    except SystemExit as exit:
        if exit.code != 0:
            raise
    torch.distributed.barrier()


def train(launcher: str, flags: Flags) -> None:
    """Launch, and fail unless each step has a finite loss and this rank's weights change."""
    train_step, before, norms = training.train_step, {}, list[float]()

    def watched(forward: Any, data: Any, model: list, *more: Any, **kwargs: Any) -> Any:
        if not norms:
            trained = (x for chunk in model for x in chunk.parameters() if x.requires_grad)
            before.update({x: x.detach().clone() for x in trained})
        result = train_step(forward, data, model, *more, **kwargs)
        losses, is_skipped, norm = result[0], result[1], result[5]
        if not all(math.isfinite(loss) for loss in losses.values()):
            raise AdapterError(f"Step {len(norms) + 1} has the losses {losses}.")
        norms.append(0.0 if is_skipped else 1.0 if norm is None else float(norm))
        return result

    sys.argv = [launcher, *as_words(flags)]
    with swapped(training, train_step=watched):
        getattr(gpt, MAINS[launcher])()
    if len(norms) != STEPS or not all(0 < norm < math.inf for norm in norms):
        raise AdapterError(f"It should take {STEPS} steps, and the gradients' norms are {norms}.")
    if before and all(torch.equal(*pair) for pair in before.items()):
        raise AdapterError("No weight has changed.")
    torch.distributed.barrier()  # A rank that leaves closes connections that others may be using.
