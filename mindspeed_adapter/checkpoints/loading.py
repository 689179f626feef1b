"""Around Megatron's load: it is complete, or it fails with the reason."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.utils import unwrap_model
from megatron.training import checkpointing, get_args
from megatron.training.checkpointing import CheckpointType

from mindspeed_adapter.checkpoints import resume, saved_model, state_keys, weights
from mindspeed_adapter.checkpoints.legacy.slots import without_gaps
from mindspeed_adapter.checkpoints.locate import locate, read_index
from mindspeed_adapter.checkpoints.names import chunk_keys
from mindspeed_adapter.checkpoints.pickles import load_rank_file, reading_safely
from mindspeed_adapter.checkpoints.ranks import raise_on_all_ranks
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.prediction import predict_before_final_norms
from mindspeed_adapter.parallel.stages import drop_noop_layers
from mindspeed_adapter.patching.swap import swapped


def read_safely(upstream: Callable) -> Any:
    """`upstream` is a call of Megatron's `_load_base_checkpoint`."""

    def load(source: Any, *args: Any, **kwargs: Any) -> Any:
        if source is None:
            raise AdapterError("The checkpoint has no file of rank 0 on this node. Restore it.")
        if isinstance(source, str):
            state = load_rank_file(source)
            drop_noop_layers(getattr(state.get("args"), "__dict__", {}))
            return state
        return safe_load(source, *args, **kwargs)

    try:
        with reading_safely():
            safe_load = torch.load
            with swapped(torch, load=load):
                return upstream()
    except SystemExit as exit:
        if exit.code is not None:  # A signal handler's.
            raise
        raise AdapterError(f"The checkpoint cannot be loaded. {exit.__context__}") from exit


def load_checked(
    upstream: Callable, ddp_model: Any, strict: bool, load_arg: str, load_dir: Any
) -> Any:
    """`upstream` is a call of Megatron's `load_checkpoint`."""
    args = get_args()
    root = load_dir if isinstance(load_dir, str) else getattr(args, load_arg)
    resume.record_layout(ddp_model, args)
    with ExitStack() as stack:
        # Other libraries store these, so there are no files to look at.
        if not args.enable_msc and args.non_persistent_ckpt_type != "local":
            stack.enter_context(reading_safely())
            found = locate(args, root)
            if found and found.format:
                is_dist = found.format == "torch_dist"
                formats = {"use_dist_ckpt": is_dist, "auto_detect_ckpt_format": False}
                stack.enter_context(swapped(args, ckpt_format=found.format, **formats))
        if args.ckpt_step and args.ckpt_format == "torch":
            # It would take the distributed optimizer's file from the tracker's iteration.
            step = (args.ckpt_step, False)
            stack.enter_context(swapped(checkpointing, read_metadata=lambda path: step))
        if args.ckpt_format in ("torch", "torch_dist"):
            model = unwrap_model(ddp_model)
            read = partial(_read_and_check, checkpointing._load_base_checkpoint, model, strict)
            stack.enter_context(swapped(checkpointing, _load_base_checkpoint=read))
        try:
            return upstream()
        except SystemExit as exit:
            if exit.code is not None:  # A signal handler's.
                raise
            # Megatron leaves with status 0 while it handles the error of an absent key.
            key = exit.__context__ and (exit.__context__.__context__ or exit.__context__)
            raise AdapterError(
                f"The checkpoint lacks {str(key or '') or 'a part of its state'}, so it cannot be "
                "resumed. Pass --finetune to load the weights alone."
            ) from exit


def _read_and_check(
    read: Callable, model: list, strict: bool, folder: str, args: Namespace, **options: Any
) -> tuple:
    """Megatron calls this for the common state of `torch_dist` (`rank0`), and then for it all."""
    allow_unused = args.dist_ckpt_strictness in ("log_all", "ignore_all")
    load = dist_checkpointing.load

    def check_and_load(sharded: dict, path: str, *more: Any, **kwargs: Any) -> Any:
        stored = read_index(Path(path)).state_dict_metadata
        weights.check_shards(sharded, stored, path, strict, allow_unused)
        state_keys.request_buffers(sharded, stored)
        if not state_keys.request_random_state(sharded, stored):
            kwargs["validate_access_integrity"] = False
        return load(sharded, path, *more, **kwargs)

    with swapped(dist_checkpointing, load=check_and_load):
        state, path, release, kind = result = read(folder, args, **options)
    if state is None:
        return result
    resumes = not release and not (args.finetune or options.get("finetune"))
    if options["rank0"]:
        if resumes and kind == CheckpointType.GLOBAL:
            resume.check_common_state(state, path, args)
        return result
    if resumes and not args.no_load_optim:
        resume.check_main_params(state, folder)
    if kind == CheckpointType.LEGACY:
        for key, chunk in zip(chunk_keys(len(model)), model, strict=True):
            if key in state and hasattr(chunk, "decoder"):
                state[key] = without_gaps(state[key], len(chunk.decoder.layers))
        with raise_on_all_ranks():
            if resumes:
                resume.check_rank_file(state, path, args, model)
        weights.fit_rank_file(state, path, model, strict, allow_unused)
    if not hasattr(state.get("args"), "consumed_train_samples"):
        state.pop("args", None)  # A converter's own arguments, not those of a training run.
    if "args" in state:
        saved_model.compare(args, vars(state["args"]), resumes)
        if _predicts_as_mindspeed(vars(state["args"])) and not args.mtp_before_final_norm:
            args.mtp_before_final_norm = bool(args.mtp_num_layers)
            for chunk in model:
                predict_before_final_norms(chunk)
    if resumes and not args.no_load_rng:
        resume.fit_random_state(state)
    return result


def _predicts_as_mindspeed(saved: dict[str, Any]) -> bool:
    is_theirs = "rope_scaling_mscale" in saved and saved["consumed_train_samples"]
    return bool(saved.get("mtp_num_layers") and (is_theirs or saved.get("mtp_before_final_norm")))
