"""The model that a checkpoint holds: a run takes its options, and may not contradict them."""

import os
import warnings
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing import load_common_state_dict
from torch.distributed.checkpoint import CheckpointException

from mindspeed_adapter.checkpoints.folder import is_same, iteration_folder, read_tracker
from mindspeed_adapter.checkpoints.names import RANK_FILE
from mindspeed_adapter.checkpoints.pickles import load_rank_file, reading_safely
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.models.config import OPTIONS, differences, fill, given_options, spell
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.models.family import families

Arguments = dict[str, Any]


def read_common_state(folder: Path) -> dict[str, Any]:
    """An iteration's arguments and counters, in either format. It needs no other rank."""
    if paths := [*folder.glob("common.pt"), *sorted(folder.glob(f"mp_rank_*/{RANK_FILE}"))]:
        return load_rank_file(paths[0])
    try:
        with warnings.catch_warnings(action="ignore"), reading_safely():
            return load_common_state_dict(str(folder))
    except CheckpointException as error:
        cause = error.failures[0][0]
        raise AdapterError(f"The arguments in {folder} cannot be read: {cause}") from error


def is_resume(args: Namespace, saved: Arguments) -> bool:
    """A converter's checkpoint has trained on nothing, and its arguments may be its defaults."""
    is_changed = args.finetune or args.override_checkpoint_args
    is_changed |= args.moe_use_upcycling and not saved.get("num_experts")
    is_base = args.lora_load and not saved.get("lora_target_modules")
    return bool(saved.get("consumed_train_samples")) and not (is_changed or is_base)


def are_nodes_apart(args: Namespace) -> bool:
    """Whether several nodes each have their own disk. It can be asked before the ranks meet."""
    return args.no_shared_storage and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"


def find_resumed(args: Namespace) -> Arguments:
    """The arguments of the run that a launch continues, if that can be told before ranks meet."""
    # Nodes with their own disks might find different things, and build different models.
    if not args.load or are_nodes_apart(args) or args.enable_hf2mg_convert:
        return {}
    if args.hf_model and is_same(args.load, args.save):  # It applies to the first launch only.
        args = Namespace(**vars(args) | {"finetune": False})
    with suppress(Exception):  # The load will name whatever is damaged, on all ranks.
        root = Path(args.load)
        if not args.finetune and (iteration := args.ckpt_step or read_tracker(root) or 0) > 0:
            saved = vars(read_common_state(iteration_folder(root, iteration))["args"])
            return saved if is_resume(args, saved) else {}
    return {}


def continue_as(args: Namespace, saved: Arguments, resumes: bool) -> None:
    """What a run takes beside the model: a resume's split, and where frozen weights are."""
    if resumes and args.data_path and args.split is None:
        args.split = saved.get("split")
    base = saved.get("lora_ckpt_filter") and saved.get("lora_base")
    if base and not (base["checkpoint"] or args.hf_model or args.pretrained_checkpoint):
        args.hf_model = saved["hf_origin"]["name"]


def _described(args: Namespace, saved: Arguments) -> tuple[Namespace, Arguments]:
    """The run's model, and the checkpoint's options. What others do not record is the run's."""
    own = describe(vars(args))
    model = describe(saved, {} if "without_te" in saved else {x: vars(own)[x] for x in OPTIONS})
    return own, {name: getattr(model, name) for name in OPTIONS}


def take(args: Namespace, saved: Arguments) -> None:
    """Give a launch the checkpoint's value of each option that the user has left out."""
    taken: set[str] = set()
    specs = [None, *([family.spec, "layer_spec"] for family in families().values())]
    while True:  # An option that is taken may change what another means.
        own, options = _described(args, saved)
        if options["spec"] not in specs:  # No module is imported because a file names it.
            del options["spec"]
        model = Namespace(**vars(own) | options)
        names = {name for name in differences(own, options) if OPTIONS[name].applies(model)} - taken
        if not names:
            break
        if "num_query_groups" in names:  # `describe` has made this switch's two values one.
            names.add("group_query_attention")
        fill(args, {name: options[name] for name in names})
        taken |= names
    if getattr(describe(saved), "hetereogenous_dist_checkpoint", False):
        args.hetereogenous_dist_checkpoint = True
    if "hf_origin" in saved:
        args.hf_origin = saved["hf_origin"]
    # A Hugging Face model may now add only what the model does not read.
    given_options(args).update(name for name, option in OPTIONS.items() if option.applies(own))


def compare(args: Namespace, saved: Arguments, resumes: bool) -> None:
    """Refuse to resume as another model. In any other load, name what differs."""
    own, options = _described(args, saved)
    resumes = resumes and is_resume(args, saved)
    kinds = ("weights", "tunable", *["lora"] * resumes)
    found = [
        f"The checkpoint has {spell(name, options[name])}, and this run "
        f"{spell(name, vars(own)[name])}."
        for name in differences(own, options)
        if OPTIONS[name].kind in kinds
    ]
    if found and resumes:
        raise AdapterError(
            f"{' '.join(found)} A resume continues the same model: correct the flags. To change "
            "the model, pass --finetune or, to keep the optimizer and the iteration, "
            "--override-checkpoint-args."
        )
    for text in found:
        log_rank_0(text)
