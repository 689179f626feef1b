"""Megatron's defaults and its Transformer Engine specs work without that package and Apex."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE, WITHOUT_TE_OR_APEX, Feature

feature = Feature("without-te", retire="Megatron falls back to its local layers.")

PROVIDER = "megatron.core.extensions.transformer_engine_spec_provider:TESpecProvider"
ASKS_VERSION = "It chooses by the version of Transformer Engine."

feature.flag(
    "--transformer-impl",
    "Without Transformer Engine, `transformer_engine` builds the same layers as `local`.",
    status="alias",
)
for _flag, _note in {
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
        # Megatron reads its own field as leave to call Apex.
        self.gemm_gradient_accumulation_fusion |= self.gradient_accumulation_fusion
        self.gradient_accumulation_fusion = False
        self.masked_softmax_fusion = False
    original()


@feature.translate
def launch_local_layers(args: Namespace) -> None:
    """Some optimizer state is stored by position, so a launch has one order of weights."""
    if args.transformer_impl == "transformer_engine" and WITHOUT_TE.holds():
        args.transformer_impl = "local"


@feature.wrap(
    "megatron.core",
    "Its classes for Transformer Engine are mocks or None, and frameworks build on them.",
    when=WITHOUT_TE,
    runs="import",
)
def install_classes(_: Any) -> None:
    from mindspeed_adapter.layers.te.classes import install

    install()


@feature.replace(f"{PROVIDER}.layer_norm", ASKS_VERSION, when=WITHOUT_TE)
def provide_te_norm(self: Any, rms_norm: bool, for_qk: bool, has_residual: bool) -> type:
    from mindspeed_adapter.layers.te.attention import TENorm

    return TENorm


@feature.replace(f"{PROVIDER}.grouped_mlp_modules", ASKS_VERSION, when=WITHOUT_TE)
def provide_te_experts(self: Any, moe_use_grouped_gemm: bool) -> Callable:
    from mindspeed_adapter.layers.te.classes import experts

    return experts(moe_use_grouped_gemm)


@feature.wrap(
    "megatron.core.transformer.multi_latent_attention:MLASelfAttention.get_query_key_value_tensors",
    "Under TP without sequence parallelism, it loses part of the rotary key's gradient.",
    retire="It sums that gradient over the ranks.",
)
def sum_rotary_key_gradient(original: Callable, self: Any) -> Any:
    from mindspeed_adapter.layers.te.attention import with_shared_rotary_key

    self.recompute_up_proj |= self.config.recompute_mla_up_proj
    return with_shared_rotary_key(original, self)


@feature.wrap(
    "mcore_bridge.tuners.lora",
    "On an NPU it takes these classes for MindSpeed's, whose sizes and results differ.",
    retire="ms-swift runs on mcore-bridge 1.8, which does not.",
    when=WITHOUT_TE,
    runs="import",
)
def adapt_as_on_cuda(module: Any) -> None:
    module.is_torch_npu_available = lambda: False
