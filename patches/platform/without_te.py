"""Megatron's defaults work without Transformer Engine and Apex."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE, WITHOUT_TE_OR_APEX, Feature
from mindspeed_adapter.patching.swap import swapped

feature = Feature("without-te", retire="Megatron falls back to its local layers.")


feature.flag(
    "--transformer-impl",
    "Without Transformer Engine, `transformer_engine` builds the same layers as `local`.",
    status="alias",
)
for _flag, _note in {
    "--no-gradient-accumulation-fusion": "Without Apex, a weight's gradient is always computed "
    "first and then added to the main gradient.",
    "--no-masked-softmax-fusion": "Flash attention has no separate softmax.",
    "--no-persist-layer-norm": "It chooses between two of Apex's kernels.",
    "--no-bias-dropout-fusion": "Nothing is compiled, so both forms run the same code.",
    "--disable-jit-fuser": "Nothing is compiled.",
}.items():
    feature.flag(_flag, _note, status="no-effect")


@feature.wrap(
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    "Fusions that are on by default raise when their CUDA extensions are missing.",
)
def drop_missing_fusions(original: Callable, self: Any) -> None:
    if WITHOUT_TE.holds():
        self.apply_rope_fusion = False  # `use_fused_rotary_pos_emb` takes its place.
    if WITHOUT_TE_OR_APEX.holds():
        self.gradient_accumulation_fusion = False
        self.masked_softmax_fusion = False
    original()


@feature.wrap(
    "megatron.training.models.gpt:_te_or_local_layer_spec",
    "Its local branch drops `--qk-l2-norm`. Its other branch builds the same layers, and keeps it.",
    retire="The local branch passes the option on.",
    when=WITHOUT_TE,
)
def keep_qk_l2_norm(original: Callable, config: Any) -> Any:
    with swapped(config.transformer, transformer_impl="transformer_engine"):
        return original()
