"""Flash attention."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE, Feature

feature = Feature("attention")

feature.switch("--use-flash-attn", "Flash attention, which keeps no S x S tensor.", config="model")
feature.shadows["--use-flash-attn"] = "Upstream parses it, and reads it nowhere."
feature.toggle(
    "--mla-fa-without-pad",
    "Give attention MLA's values as they are, not zero-padded to the keys' width. An NPU always "
    "does.",
    config="model",
)
feature.toggle(
    "--use-fused-ring-attention-update",
    "On an NPU, join the ring's partial results with torch_npu's kernel. `selftest --time` says "
    "whether that is faster.",
    config="model",
)
feature.flag(
    "--attention-backend",
    "`flash`, `fused` and `auto` are flash attention. `unfused` and `local` switch it off.",
    status="alias",
)
feature.flag(
    "--attention-softmax-in-fp32",
    "Flash attention's softmax is always fp32. Under `--no-use-flash-attn` it is Megatron's flag.",
    status="no-effect",
)
feature.flag(
    "--apply-query-key-layer-scaling",
    "It guards a half-precision softmax against overflow, and flash attention has none. Under "
    "`--no-use-flash-attn` it is Megatron's flag.",
    status="no-effect",
)
feature.flag(
    "--no-create-attention-mask-in-dataloader",
    "The S x S mask is only built for `--reset-attention-mask` without flash attention.",
    status="no-effect",
)


@feature.translate
def follow_attention_backend(args: Namespace) -> None:
    from megatron.core.transformer.enums import AttnBackend

    if args.attention_backend in (AttnBackend.unfused, AttnBackend.local):
        args.use_flash_attn = False
        args.attention_backend = AttnBackend.unfused  # Upstream's `local` insists on a `--spec`.


@feature.check_config
def check_flash_attention(config: Any) -> Iterator[str]:
    from mindspeed_adapter.layers.attention import is_flash

    if not is_flash(config):
        if config.context_parallel_size > 1 and WITHOUT_TE.holds():
            yield (
                "--context-parallel-size above 1 needs flash attention. "
                "Remove --no-use-flash-attn and --attention-backend."
            )
        return
    if config.window_size and config.window_size[1] != 0:
        yield "A --window-size that looks ahead needs --no-use-flash-attn."
