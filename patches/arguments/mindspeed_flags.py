"""MindSpeed's flags that are another name for something here, or a hint that nothing needs."""

from mindspeed_adapter.features import Feature

feature = Feature("mindspeed-flags")


def _share(text: str) -> float:
    return float(text) or 1.0  # MindSpeed's 0 leaves the whole head.


feature.toggle(
    "--use-glm-rope",
    "`--rotary-interleaved`: neighbouring channels rotate together.",
    status="alias",
    dest="rotary_interleaved",
)
feature.flag(
    "--partial-rotary-factor",
    "`--rotary-percent`.",
    status="alias",
    dest="rotary_percent",
    type=_share,
    default=1.0,
)
feature.toggle(
    "--add-rmsnorm-offset",
    "`--apply-layernorm-1p`: norms multiply by 1 + weight.",
    status="alias",
    dest="layernorm_zero_centered_gamma",
)
feature.flag(
    "--shape-order",
    "It chooses the attention kernel's layout, which here follows from the inputs.",
    status="no-effect",
    choices=["SBH", "BSH", "BSND", "BNSD"],
)
feature.flag(
    "--sparse-mode",
    "0 to 4 choose how the attention kernel is told its mask, which here follows from the model. "
    "Higher modes are other masks, and are not accepted.",
    status="no-effect",
    type=int,
    choices=range(5),
)
feature.toggle(
    "--kv-head-repeat-before-uly-alltoall",
    "Ulysses always repeats KV heads, as far as its ranks need.",
    status="no-effect",
)
feature.flag(
    "--output-layer-slice-num",
    "It splits the output layer's matmul into pieces, and joins them. `--loss-chunk-size` is what "
    "saves memory.",
    status="no-effect",
    type=int,
)
feature.flag(
    "--ai-framework",
    "It chooses the framework that runs the same model. Here that is PyTorch.",
    status="no-effect",
    choices=("pytorch", "mindspore"),
)
feature.flag(
    "--tokenizer-padding-side",
    "Samples are padded on the right, where causal attention needs no mask. The loss is the same.",
    status="no-effect",
    choices=("left", "right"),
)
feature.flag("--max-new-tokens", "Training generates no text.", status="no-effect", type=int)
feature.toggle("--skip-bias-add", "MindSpeed-LLM reads it nowhere either.", status="no-effect")
feature.toggle(
    "--enable-share-memory",
    "It chooses how the documents' lengths reach other ranks, which here is with the batch.",
    status="no-effect",
)
