"""Starting from a Hugging Face model."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.patching.swap import swapped

feature = Feature("hf", retire="Megatron loads Hugging Face models.")


feature.flag(
    "--hf-model",
    "A Hugging Face folder or Hub id, which gives the architecture, the weights and the "
    "tokenizer. Explicit flags win, and so does a checkpoint in `--load`.",
    metavar="DIR_OR_HUB_ID",
)
feature.toggle(
    "--enable-hf2mg-convert",
    "`--load` names a Hugging Face folder, which is read as `--hf-model` is.",
    status="alias",
)
feature.flag("--model-type-hf", "Must agree with the model's config.json, which decides.", type=str)
feature.flag(
    "--mg-save-dir",
    "Keep a `torch_dist` copy of the Hugging Face model here, rewritten when the source changes.",
    type=str,
)
feature.toggle(
    "--enable-mg2hf-convert",
    "Run `export-hf` on each checkpoint, into `mg2hf_iterationN`, while training goes on.",
)
feature.toggle("--only-convert-last-checkpoint", "Export only the last iteration's.")
feature.flag("--hf-save-dir", "Where those exports go. By default, in `--save`.", type=str)
feature.flag("--hf-cfg-dir", "The `--hf-model` of those exports.", type=str)


def _has_model(args: Namespace) -> bool:
    return bool(getattr(args, "hf_model", None) or getattr(args, "enable_hf2mg_convert", False))


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    from mindspeed_adapter.checkpoints.saved_model import are_nodes_apart

    if args.hf_model == "":
        yield "--hf-model is empty. Name a folder or a Hub id."
    if args.hf_model and args.load_main_params_from_ckpt:
        yield (
            "--load-main-params-from-ckpt needs a checkpoint. Make one with `import-hf`, and pass "
            "it as --load with --use-checkpoint-args in place of the Hugging Face model."
        )
    for dest in ("only_convert_last_checkpoint", "hf_save_dir", "hf_cfg_dir"):
        if getattr(args, dest) and not args.enable_mg2hf_convert:
            yield f"{flag_of(dest)} would have no effect. Add --enable-mg2hf-convert."
    if args.enable_mg2hf_convert and (are_nodes_apart(args) or args.enable_msc or not args.save):
        yield "--enable-mg2hf-convert needs a --save folder that all nodes share."
    for dest in ("mg_save_dir", *["model_type_hf"] * (not args.enable_mg2hf_convert)):
        if getattr(args, dest) and not args.hf_model:
            yield f"{flag_of(dest)} needs --enable-hf2mg-convert or --hf-model."
    # Megatron would find no checkpoint there, and train from random weights.
    names = {path.name for path in Path(args.load).glob("*")} if args.load else set()
    if ".partial" in names and "latest_checkpointed_iteration.txt" not in names:
        yield f"--load {args.load} is an unfinished conversion. Run `import-hf` again."


@feature.wrap(
    "megatron.training.global_vars:_build_tokenizer",
    "Refuse a tokenizer that is empty or too large, and record what an export needs of it.",
)
def record_tokenizer(original: Callable, args: Any) -> Any:
    from mindspeed_adapter.data.model_config import reading_config
    from mindspeed_adapter.hf.files import plain_config
    from mindspeed_adapter.hf.tokenizer import record

    # transformers cannot read Kimi-K2's own config without running the code beside it.
    with reading_config(plain_config) if _has_model(args) else reading_config():
        tokenizer = original()
    record(args, tokenizer)
    return tokenizer


@feature.wrap(
    "megatron.training.training:setup_model_and_optimizer",
    "It loads weights only when it is given a checkpoint folder.",
)
def ask_for_weights(original: Callable) -> Any:
    from megatron.training import get_args

    args = get_args()
    if not _has_model(args) or args.pretrained_checkpoint:
        return original()
    with swapped(args, pretrained_checkpoint=args.hf_model):
        return original()


@feature.wrap(
    "megatron.training.checkpointing:load_checkpoint",
    "Until `--load` holds a checkpoint, the weights are the Hugging Face model's.",
)
def load_model_or_checkpoint(
    original: Callable,
    ddp_model: Any,
    optimizer: Any,
    checkpointing_context: Any,
    **resumed_state: Any,
) -> Any:
    from megatron.training import get_args

    args = get_args()
    if not _has_model(args) or args.pretrained_checkpoint != args.hf_model:
        return original()
    from mindspeed_adapter.hf import load

    with swapped(args, pretrained_checkpoint=None):
        if load.has_checkpoint(args, checkpointing_context):
            load.drop_finetune(args)
            return original()
    load.load_weights(ddp_model, args)
    if optimizer is not None:
        optimizer.reload_model_params()
    return 0, 0
