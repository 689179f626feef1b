"""MXFP8 in linear layers and experts, without Transformer Engine."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.errors import raise_problems
from mindspeed_adapter.features import WITHOUT_TE, Feature
from mindspeed_adapter.messages import log_once
from mindspeed_adapter.refused import NEEDS_TE, problems

feature = Feature("mxfp8", retire="Megatron's FP8 recipes work without Transformer Engine.")

feature.flag(
    "--fp8-format",
    "Linear layers and experts compute in MXFP8. With `hybrid`, their outputs' gradients are E5M2.",
    config="model",
)
feature.flag("--fp8-recipe", "Only `mxfp8`.")
feature.flag("--no-fp8-wgrad", "Weights' gradients come from unquantised operands.")
feature.flag("--first-last-layers-bf16", "The first and last layers are not quantised.")
feature.switch("--use-gmm-fp8", "`--fp8-format` covers the routed experts.", config="model")
feature.toggle(
    "--fp8-reuse-quantized-weight",
    "Quantise each weight once a step, and keep it until the step's last backward pass.",
    config="model",
)
for _flag in ("margin", "interval", "amax-history-len", "amax-compute-algo"):
    feature.flag(f"--fp8-{_flag}", "It tunes delayed scaling, and not MXFP8.", status="no-effect")
feature.flag("--keep-fp8-transpose-cache", "Only Megatron's FSDP reads it.", status="no-effect")

REFUSED = {
    "Parameters are stored and sent unquantised. Remove the flag, and use "
    "--fp8-reuse-quantized-weight.": "--fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag",
    "MXFP8 takes any number of tokens here. Remove the flag.": """
        --moe-router-padding-for-quantization --moe-router-padding-for-fp8""",
    f"{NEEDS_TE}.": "--fp8-output-proj --fp8-quantizer-factory",
}
# Only a config has these.
FIELDS = """
    fp8_param fp8_recipe_attrs fp8_dot_product_attention fp8_multi_head_attention
    activation_func_fp8_input_store quant_recipe
"""
feature.refuse_flags(REFUSED, WITHOUT_TE)


@feature.refuse
@feature.check_config
def check_recipe(settings: Any) -> Iterator[str]:
    ours = not settings.use_gmm_fp8 or settings.fp8_reuse_quantized_weight
    if not WITHOUT_TE.holds():
        if ours:
            yield "--no-use-gmm-fp8 and --fp8-reuse-quantized-weight are not Transformer Engine's."
        return
    if given := [name for name in FIELDS.split() if getattr(settings, name, None)]:
        yield f"{', '.join(given)} needs Transformer Engine, which runs only on CUDA. Unset it."
    if not (format := settings.fp8 or getattr(settings, "fp8_format", None)):
        if ours or settings.fp8_recipe == "mxfp8" or settings.first_last_layers_bf16:
            log_once("Nothing is quantised without --fp8-format, so its options have no effect.")
    elif settings.fp8_recipe != "mxfp8" or format not in ("e4m3", "hybrid"):
        yield (
            f"--fp8-format {format} with --fp8-recipe {settings.fp8_recipe} is not supported here. "
            "Use e4m3 or hybrid, with --fp8-recipe mxfp8."
        )
    elif getattr(settings, "enable_autocast", False):
        yield "--fp8-format does not work with enable_autocast. Use --bf16."
    elif settings.first_last_layers_bf16 and (
        min(settings.num_layers_at_start_in_bf16, settings.num_layers_at_end_in_bf16) < 0
    ):
        yield "--num-layers-at-start-in-bf16 and --num-layers-at-end-in-bf16 must be 0 or more."


@feature.wrap(
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    "Megatron reads `fp8` as leave to call Transformer Engine, so it moves to `fp8_format`.",
    when=WITHOUT_TE,
)
def move_fp8_format(original: Callable, self: Any) -> None:
    self.fp8_format, self.fp8 = self.fp8 or self.fp8_format, None
    original()


def choose_quantized_layers(original: Callable, self: Any, config: Any = None) -> None:
    config = config or self.config
    if config.fp8:  # A framework has set it on a finished config.
        raise_problems([*problems(REFUSED, config), *check_recipe(config)])
        config.fp8_format, config.fp8 = config.fp8, None
    original()
    if config.fp8_format:
        from mindspeed_adapter.layers.mxfp8 import mark_quantized

        mark_quantized(self)


for _builder in (
    "models.gpt.gpt_model:GPTModel.__init__",
    "models.hybrid.hybrid_model:HybridModel.__init__",
    "transformer.transformer_block:TransformerBlock._build_layers",  # For any other model.
):
    feature.wrap(
        f"megatron.core.{_builder}",
        "Transformer Engine's autocast decides which layers are quantised.",
        when=WITHOUT_TE,
    )(choose_quantized_layers)


def multiply_quantized(original: Callable, self: Any, input: Any, weight: Any, **rest: Any) -> Any:
    from mindspeed_adapter.layers.mxfp8 import recipe_of

    if (recipe := recipe_of(self)) is None:
        return original()
    from mindspeed_adapter.layers.overlapped_linear import whole_product

    collectives = (rest["allreduce_dgrad"], rest["sequence_parallel"], rest["tp_group"])
    return whole_product(input, weight, rest["bias"], *collectives, recipe)


for _kind in ("Column", "Row"):
    feature.wrap(
        f"megatron.core.tensor_parallel.layers:{_kind}ParallelLinear._forward_impl",
        "Megatron's own linear layers ignore FP8.",
        when=WITHOUT_TE,
    )(multiply_quantized)


@feature.wrap(
    "megatron.core.pipeline_parallel.schedules:get_forward_backward_func",
    "Weights are constant during a schedule, and anything may change them between two.",
    when=WITHOUT_TE,
)
def reuse_quantized_weights(original: Callable) -> Callable:
    from mindspeed_adapter.ops.mxfp8 import reusing

    return reusing()(original())
