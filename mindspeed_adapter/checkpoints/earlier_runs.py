"""A launch saves only beside the run that it continues, and loads what the user has named."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from mindspeed_adapter.checkpoints.folder import TRACKER, is_same
from mindspeed_adapter.checkpoints.staging import PREFIX
from mindspeed_adapter.errors import AdapterError


def _iterations(root: Path) -> list[str]:
    """Less one that a job was publishing when it was killed."""
    found = (path for path in root.glob("iter_*") if path.name[5:].isdecimal())
    return sorted(x.name for x in found if not x.with_name(PREFIX + x.name).exists())


def _will_save(args: Namespace) -> bool:
    return bool(args.save) and not (args.skip_train or args.ckpt_convert_format or args.enable_msc)


def check_save_folder(args: Namespace) -> Iterator[str]:
    if not _will_save(args) or not (held := _iterations(Path(args.save))):
        return
    is_loaded = is_same(args.load, args.save)
    # With a Hugging Face model, --finetune applies to the first launch only.
    if (is_loaded and args.hf_model) or (
        not args.finetune and (is_loaded or is_same(args.lora_load, args.save))
    ):
        return
    how = "--lora-load" if args.lora_target_modules and args.load else "--load"
    how = f"{how} {args.save}" + " without --finetune" * args.finetune
    if args.enable_hf2mg_convert:
        how = f"--hf-model {args.hf_model} --load {args.save} for --enable-hf2mg-convert"
    yield (
        f"--save {args.save} holds an earlier run, up to {held[-1]}, which this one would "
        f"overwrite. To continue it, pass {how}. Otherwise choose another --save, or delete it."
    )


def check_fresh_start(args: Namespace, root: Path) -> None:
    """No checkpoint in `root` is how a first launch looks, if that is where it will save."""
    if (root / ".metadata").exists() or any(root.glob("mp_rank_*")):
        raise AdapterError(f"{root} is one iteration of a checkpoint. Pass the folder above it.")
    if held := _iterations(root):
        raise AdapterError(
            f"{root} holds {held[-1]}, and no {TRACKER}. To load that iteration, write "
            f"{int(held[-1][5:])} into a file of that name."
        )
    is_required = (args.finetune or args.exit_on_missing_checkpoint) and not args.hf_model
    is_named = is_same(root, args.load) and not is_same(root, args.save)
    if is_required or is_named or any(root.glob("*.safetensors")):
        required = ", or remove --exit-on-missing-checkpoint" * args.exit_on_missing_checkpoint
        start = args.hf_model or args.pretrained_checkpoint or "random weights"
        raise AdapterError(
            f"There is no checkpoint in {root} (it has no {TRACKER}), so training would start "
            f"from {start}. Correct the path or remove it, or pass a Hugging Face model as "
            f"--hf-model{required}."
        )
