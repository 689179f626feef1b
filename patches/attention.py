"""Flash attention."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.patches.feature import Feature

feature = Feature("attention")

feature.switch("--use-flash-attn", "Flash attention, which keeps no S x S tensor.", config="model")
feature.flag(
    "--mla-fa-without-pad",
    "Give the attention kernel MLA's values as they are, not zero-padded to the keys' width.",
    config="model",
    action="store_true",
)
feature.flag(
    "--attention-backend",
    "`flash`, `fused` and `auto` are flash attention. `unfused` and `local` switch it off.",
    status="alias",
)
feature.flag(
    "--attention-softmax-in-fp32", "Flash attention's softmax is always fp32.", status="no-effect"
)
feature.flag(
    "--apply-query-key-layer-scaling",
    "It guards a half-precision softmax against overflow, and flash attention has none.",
    status="no-effect",
)
feature.flag(
    "--no-create-attention-mask-in-dataloader",
    "The S x S mask is only ever built for `--reset-attention-mask`.",
    status="no-effect",
)


@feature.translate
def drop_causal_mask(args: Namespace) -> None:
    from megatron.core.transformer.enums import AttnBackend

    if args.attention_backend in (AttnBackend.unfused, AttnBackend.local):
        args.use_flash_attn = False
        args.attention_backend = AttnBackend.unfused  # Upstream's `local` insists on a `--spec`.
    args.create_attention_mask_in_dataloader = args.reset_attention_mask


@feature.check
def check_document_masks(args: Namespace) -> Iterator[str]:
    has_middle_stages = (
        args.pipeline_model_parallel_size > 2
        or args.num_layers_per_virtual_pipeline_stage
        or args.num_virtual_stages_per_pipeline_rank
        or (args.pipeline_model_parallel_layout or "").count("|") > 1
    )
    if args.reset_attention_mask and has_middle_stages:
        yield (
            "--reset-attention-mask would be lost on the middle pipeline stages, which read no "
            "data. Use at most two stages, with no virtual ones."
        )


@feature.check_config
def check_flash_attention(config: Any) -> Iterator[str]:
    if not _is_flash(config):
        return
    remedy = "needs --no-use-flash-attn."
    if config.softmax_type != "vanilla":
        yield f"--softmax-type {config.softmax_type} {remedy}"
    if config.window_size and config.window_size[1] != 0:
        yield f"A --window-size that looks ahead {remedy}"


def _is_flash(config: Any) -> bool:
    return config.use_flash_attn and config.attention_backend.name not in ("unfused", "local")


def build_core_attention(config: Any, **options: Any) -> Any:
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    from mindspeed_adapter.layers.attention import FlashAttention

    if _is_flash(config):
        return FlashAttention(config, **options)
    # MLA passes its head widths, which Megatron's class does not take. Only its output needs one.
    options.pop("k_channels", None)
    value_width = options.pop("v_channels", config.kv_channels)
    attention = DotProductAttention(config, **options)
    attention.hidden_size_per_partition = attention.num_attention_heads_per_partition * value_width
    return attention


@feature.replace(
    "megatron.core.models.backends:LocalSpecProvider.core_attention",
    "Megatron's local attention keeps every score.",
    retire="The spec provider can be chosen from outside.",
)
def flash_core_attention(self: Any) -> Callable:
    return build_core_attention
