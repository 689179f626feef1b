"""LoRA."""

from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature

feature = Feature("lora", retire="Megatron has LoRA.")

CHECKPOINTING = "megatron.training.checkpointing"

feature.flag(
    "--lora-target-modules",
    "Freeze the model, and train a low-rank update of the linear layers of these names, Megatron's "
    "or transformers', or of `all`.",
    config="model",
    nargs="+",
)
feature.flag("--lora-r", "The update's rank.", config="model", type=int, default=16)
feature.flag(
    "--lora-alpha", "The update is scaled by alpha / r.", config="model", type=float, default=32
)
feature.toggle(
    "--lora-fusion",
    "Scale the update and add it inside its own matmul. It is never added to the weight.",
    config="model",
)
feature.flag(
    "--lora-ckpt-filter",
    "Leave the frozen weights out of checkpoints. That is the default where they were loaded from "
    "another place, and `--no-lora-ckpt-filter` keeps them.",
    action=BooleanOptionalAction,
)
feature.flag(
    "--lora-load",
    "A checkpoint of adapters, loaded over the base model. Adapters in `--load` come first.",
    metavar="DIR",
)


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    if not args.lora_target_modules:
        for flag in feature.flags:
            if flag.is_set(args):
                yield f"{flag.name} would have no effect. Add --lora-target-modules, or remove it."
    elif not (args.hf_model or args.load or args.pretrained_checkpoint):
        yield "LoRA would freeze random weights. Give it the base model, as --hf-model or --load."


@feature.check_config
def check_config(config: Any) -> Iterator[str]:
    if config.lora_target_modules and not (config.lora_r >= 1 and config.lora_alpha > 0):
        yield "--lora-r and --lora-alpha must be above 0."


def adapt_model(original: Callable, self: Any) -> None:
    original()
    if self.config.lora_target_modules:
        from mindspeed_adapter.lora.model import add_adapters

        add_adapters(self)


for _model in ("gpt.gpt_model:GPTModel", "hybrid.hybrid_model:HybridModel"):
    feature.wrap(
        f"megatron.core.models.{_model}.__init__",
        "Weights are frozen before Megatron makes gradient buffers and an optimizer for them.",
    )(adapt_model)


@feature.wrap(
    f"{CHECKPOINTING}:load_checkpoint",
    "The frozen weights and the adapters may come from two places.",
)
def load_in_two_parts(original: Callable, ddp_model: Any) -> Any:
    from megatron.training import get_args

    if not getattr(get_args(), "lora_target_modules", None):
        return original()
    from mindspeed_adapter.lora.loading import load_base_and_adapters

    return load_base_and_adapters(original, ddp_model, get_args())


@feature.wrap(f"{CHECKPOINTING}:save_checkpoint", "`--lora-ckpt-filter` saves only the adapters.")
def save_adapters(original: Callable, model: Any) -> Any:
    from megatron.training import get_args

    from mindspeed_adapter.lora.loading import only

    with only(model, base=not getattr(get_args(), "lora_ckpt_filter", False), adapters=True):
        return original()
