"""The fused vocabulary-parallel loss, whole or in chunks."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature

feature = Feature("loss")

CHUNKS = "Hand the chunked loss to Megatron as its `output_processor`, which no script does."
PROCESSOR = "The output processor is part of the config."

feature.switch(
    "--use-fused-cross-entropy",
    "Vocabulary-parallel loss with one collective, and no fp32 copy of the logits kept.",
    config="model",
)
feature.flag(
    "--loss-chunk-size",
    "Compute the output layer and loss for this many tokens at a time, and keep no logits.",
    config="model",
    type=int,
)
feature.flag(
    "--loss-compute-mode",
    "`chunk` is `--loss-chunk-size`, by default 1024. `default` switches that flag off.",
    status="alias",
    choices=["default", "chunk"],
)
feature.flag(
    "--cross-entropy-loss-fusion",
    "The fused loss is on anyway. With it off, this selects upstream's.",
    status="no-effect",
)


@feature.translate
def follow_compute_mode(args: Any) -> None:
    if args.loss_compute_mode == "default":
        args.loss_chunk_size = None
    elif args.loss_compute_mode == "chunk" and args.loss_chunk_size is None:
        args.loss_chunk_size = 1024


@feature.check_config
def check_chunks(config: Any) -> Iterator[str]:
    if config.loss_chunk_size is None:
        return
    if config.loss_chunk_size < 1:
        yield "--loss-chunk-size must be a number of tokens, such as 512."
    if not config.use_fused_cross_entropy:
        yield "--loss-chunk-size needs the fused loss. Remove --no-use-fused-cross-entropy."
    if config.defer_embedding_wgrad_compute:
        yield "--defer-embedding-wgrad-compute keeps all the logits. Remove --loss-chunk-size."


@feature.check
def check_logits_are_not_needed(args: Any) -> Iterator[str]:
    if args.loss_chunk_size and (args.logits_save_dir or args.logits_load_dir):
        yield "--logits-save-dir and --logits-load-dir need the logits. Remove --loss-chunk-size."


@feature.wrap(
    "megatron.core.models.common.language_module.language_module:"
    "LanguageModule.compute_language_model_loss",
    "Megatron's loss makes three all-reduces, keeps an fp32 copy of the logits, and gives "
    "probability to the rows that pad the vocabulary.",
    retire="The spec provider chooses the loss.",
)
def fused_loss(
    original: Callable, self: Any, labels: Any, logits: Any, return_argmax: bool = False
) -> Any:
    from mindspeed_adapter.layers.loss import loss_from_logits

    losses = loss_from_logits(original, self, labels, logits)
    is_ours = self.config.use_fused_cross_entropy
    # Given None, the caller finds the argmax.
    return (losses, None) if return_argmax and is_ours else losses


@feature.wrap("megatron.core.models.gpt.gpt_model:GPTModel._postprocess", CHUNKS, retire=PROCESSOR)
def chunk_the_loss(original: Callable, self: Any, labels: Any, output_processor: Any) -> Any:
    from mindspeed_adapter.layers.loss import loss_in_chunks

    if self.config.loss_chunk_size and output_processor is None and labels is not None:
        return original(output_processor=loss_in_chunks)
    return original()
