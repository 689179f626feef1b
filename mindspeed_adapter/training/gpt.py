"""The launchers' step and loss, which Megatron's loop calls."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.core.utils import get_attr_wrapped_model
from megatron.training import get_args, get_timers, pretrain
from megatron.training.argument_utils import (
    core_transformer_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.initialize import initialize_megatron
from torch import Tensor

from mindspeed_adapter.errors import naming_refusals
from mindspeed_adapter.hf import on_save
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.models.family import family_of
from mindspeed_adapter.patches import releases
from mindspeed_adapter.training import console, dpo, epochs, instructions, progress, step_line, text
from mindspeed_adapter.training.batches import documents

# --check-for-spiky-loss flags a loss this many times the largest so far, as upstream does.
SPIKE = 10

_unchecked: list[Tensor] = []


def main(**defaults: Any) -> None:
    """The launchers differ only in `defaults` for some flags."""

    def with_defaults(parser: ArgumentParser) -> ArgumentParser:
        parser.set_defaults(**defaults, is_launcher=True)
        return parser

    with console.brief():
        args = parse_and_validate_args(
            with_defaults, args_defaults={"tokenizer_type": "GPT2BPETokenizer"}
        )
        text.check_launcher_flags(args)
        datasets = epochs.measured_datasets(args)
        with step_line.extended(args), dpo.with_reference(args):
            train(args, datasets)


pretrain_mamba = partial(main, is_hybrid_model=True)
posttrain = partial(main, stage="sft")


def configure(args: Namespace) -> tuple[Any, Callable]:
    """Megatron's run config, and its `initialize_megatron` for a caller with a loop of its own."""
    args.feeds_dualpipev = True
    with naming_refusals():
        config = pretrain_cfg_container_from_args(args, family_of(args).model_config(args))
        options = releases.module_of(releases.megatron_version()).start(args, config)
    return config, partial(initialize_megatron, get_embedding_ranks=embedding_ranks, **options)


def train(args: Namespace, datasets: Callable) -> None:
    """Run Megatron's loop."""
    config, _ = configure(args)
    args.may_report_samples = False  # Every step has the global batch size.

    @wraps(datasets)
    def datasets_if_needed(*more: Any, **kwargs: Any) -> Any:
        progress.skip_finished_run(args)
        return datasets(*more, **kwargs)

    try:
        with progress.requiring_an_update(args):
            pretrain(
                config,
                datasets_if_needed,
                ModelType.encoder_or_decoder,
                forward_step,
                get_embedding_ranks=embedding_ranks,
            )
    except SystemExit as exit:
        # A conversion that succeeds leaves in the same way as a launch that Megatron gives up.
        if exit.code == 0:  # It was asked to stop.
            on_save.wait()
        if exit.code is not None or not args.ckpt_convert_format:
            raise
    on_save.wait()


def forward_step(samples: Iterator | None, model: torch.nn.Module) -> tuple[Tensor, Callable]:
    timer = get_timers()("batch-generator", log_level=2)
    timer.start()
    data = instructions if text.is_tuning(get_args()) else text
    batch = data.next_batch(samples, get_attr_wrapped_model(model, "vp_stage"), model.training)
    timer.stop()
    inputs = (batch.get(name) for name in ("tokens", "position_ids", "attention_mask"))
    output = model(
        *inputs,
        labels=batch.get("labels"),
        loss_mask=batch.get("loss_mask"),
        packed_seq_params=documents(batch),
        **({"padding_mask": batch["padding_mask"]} if "padding_mask" in batch else {}),
    )
    if "answers" in batch:
        return output, partial(dpo.loss, masked_loss, batch)
    return output, lambda losses: masked_loss(batch["loss_mask"], losses)


def masked_loss(mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """mask, losses: [B, S]. Returns the sum, the token count, and both for the log."""
    loss, count = (losses.float() * mask).sum(), mask.sum()
    args, reruns = get_args(), get_rerun_state_machine()
    if args.check_for_nan_in_loss_and_grad:
        _unchecked.append(loss.detach())
    # Reading a loss waits for the device, so a step's are read together, before its update.
    if len(_unchecked) >= (get_num_microbatches() if torch.is_grad_enabled() else 1):
        total, message = torch.stack(_unchecked).sum(), "the loss is NaN or infinite"
        _unchecked.clear()
        reruns.validate_result(total, lambda value: not value.isfinite(), message, fatal=True)
    if args.check_for_spiky_loss:
        factor = getattr(args, "spiky_loss_factor", SPIKE)
        is_spike = partial(reruns.is_unexpectedly_large, threshold=factor, context="loss")
        reruns.validate_result(loss, is_spike, "the loss has a spike", fatal=False)
    # The log divides by the count, which is 0 if a whole step is masked.
    return loss, count.int(), {"lm loss": torch.stack((loss.detach(), count.clamp(min=1e-9)))}


def embedding_ranks(pipeline: list[int]) -> list[Any]:
    """The ranks of one pipeline that hold a copy of the input embedding."""
    args = get_args()
    ranks = {pipeline[0]}
    if len(pipeline) > 1 and not script_flag("schedules_method"):
        ranks.update(get_mtp_ranks(pipeline, core_transformer_config_from_args(args)))
        if not args.untie_embeddings_and_output_weights:
            ranks.add(pipeline[-1])
    return sorted(ranks)
