"""A launch's family completes and checks its flags, and Megatron's specs take our provider."""

from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import script_flag

feature = Feature("family", retire="The spec provider can be chosen from outside.")

SPECS = "megatron.core.models.gpt.gpt_layer_specs"
PROVIDER = "megatron.core.models.backends:LocalSpecProvider"

feature.flag(
    "--num-zero-experts",
    "LongCat's router has this many more experts, which return their input.",
    config="model",
    type=int,
)
POST_NORMS = ("--post-self-attn-layernorm", "--post-mlp-layernorm")
POST_NORM_SPEC = ["mindspeed_adapter.models.gemma2", "layer_spec"]
for _flag in POST_NORMS:
    feature.toggle(_flag, f"slime's two are `--spec {' '.join(POST_NORM_SPEC)}`.", status="alias")


def _family(args: Namespace) -> Any:
    from mindspeed_adapter.models.family import family_of

    return family_of(args)


@feature.translate
def translate_for_family(args: Namespace) -> None:
    is_open = args.spec in (None, ["slime_plugins.models.glm4", "get_glm_spec"])
    if args.post_self_attn_layernorm and args.post_mlp_layernorm and is_open:
        args.spec = POST_NORM_SPEC
    _family(args).translate(args)


@feature.check
def check_for_family(args: Namespace) -> Iterable[str]:
    if (args.post_self_attn_layernorm or args.post_mlp_layernorm) and args.spec != POST_NORM_SPEC:
        yield f"{' and '.join(POST_NORMS)} choose the layers. Give both, and no --spec."
    if args.num_zero_experts and _family(args).model_type != "longcat_flash":
        yield "--num-zero-experts needs --spec mindspeed_adapter.models.longcat layer_spec."
    if getattr(args, "enable_mg2hf_convert", False):
        from mindspeed_adapter.hf import on_save

        yield from on_save.check(args)
    yield from _family(args).check(args)


@feature.wrap(
    "megatron.training.training:num_floating_point_operations",
    "Its formulas miss parts of some families' layers.",
    retire="It asks the layers.",
)
def count_for_family(original: Callable, batch_size: int, total_real_tokens_in_batch: Any) -> Any:
    from megatron.training import get_args

    if not (length := script_flag("seq_length")):
        return original()
    tokens = (
        batch_size * length if total_real_tokens_in_batch is None else total_real_tokens_in_batch
    )
    return original() + 3 * tokens * _family(get_args()).uncounted_flops(get_args())


@feature.replace(
    f"{SPECS}:get_gpt_layer_local_submodules",
    "Its MLA loses part of the rotary key's gradient under TP, and its MLA and MoE layers store "
    "their norms under other keys than Transformer Engine's do.",
    retire="The local layers have Transformer Engine's sharding and keys.",
)
def build_submodules(
    num_experts: int | None,
    moe_grouped_gemm: bool,
    qk_layernorm: bool,
    multi_latent_attention: bool,
    qk_l2_norm: bool,
    fp8: str | None,
    normalization: str | None = None,
) -> Any:
    """Megatron ignores `fp8` too, and a norm reads `normalization` from the config."""
    from mindspeed_adapter.layers.provider import layer_submodules

    # Megatron's builders of a launch's model pass this on only to Transformer Engine's spec.
    qk_l2_norm = qk_l2_norm or bool(script_flag("qk_l2_norm"))
    attention = (qk_layernorm, qk_l2_norm, multi_latent_attention)
    return layer_submodules(num_experts, moe_grouped_gemm, *attention)


@feature.replace(f"{PROVIDER}.core_attention", "Its attention keeps every score.")
def provide_attention(self: Any) -> Callable:
    from mindspeed_adapter.layers.attention import CoreAttention

    return CoreAttention


@feature.replace(f"{PROVIDER}.grouped_mlp_modules", "Its experts are never grouped.")
def provide_experts(self: Any, moe_use_grouped_gemm: bool) -> Callable:
    from mindspeed_adapter.layers.provider import SpecProvider

    return SpecProvider().grouped_mlp_modules(moe_use_grouped_gemm)
