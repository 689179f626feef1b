"""`--swap-attention`: attention's saved activations wait for backward on the host."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE_OR_APEX, Feature
from mindspeed_adapter.messages import log_rank_0

feature = Feature(
    "swap_attention", retire="Megatron offloads activations without Transformer Engine."
)

# MindSpeed's names, and the layer's attributes.
MODULES = {
    "input_norm": "input_layernorm",
    "self_attention": "self_attention",
    "post_attention_norm": "pre_mlp_layernorm",
}
EVERY_MODULE = ",".join(MODULES)

feature.toggle(
    "--swap-attention",
    "Keep what attention saves for backward on the host. With `--recompute-num-layers N` and no "
    "granularity, each stage's first N layers also recompute their MLP.",
    config="model",
)
feature.flag(
    "--swap-modules",
    f"What `--swap-attention` covers. The default is all: `{EVERY_MODULE}`.",
    config="model",
    default=EVERY_MODULE,
)
feature.toggle(
    "--mla-swap-core-attn-out",
    "`--swap-attention --swap-modules self_attention`, which swaps that output and more.",
    status="alias",
)


@feature.translate
def swap_core_output(args: Any) -> None:
    if not args.mla_swap_core_attn_out:
        return
    if not args.swap_attention and args.swap_modules == EVERY_MODULE:
        args.swap_modules = "self_attention"
    elif "self_attention" not in args.swap_modules.split(","):
        args.swap_modules += ",self_attention"
    args.swap_attention = True


@feature.check
def check_there_is_something_to_swap(args: Any) -> Iterator[str]:
    if not args.swap_attention:
        if args.swap_modules != EVERY_MODULE:
            yield "--swap-modules would have no effect. Add --swap-attention."
        return
    # Not an error: MindSpeed-LLM's own scripts pass the two together.
    if args.recompute_granularity == "full" and args.recompute_method == "uniform":
        log_rank_0("--swap-attention has nothing to swap: `uniform` recomputes every layer whole.")


@feature.check_config
def check(config: Any) -> Iterator[str]:
    if not config.swap_attention:
        return
    if unknown := [name for name in config.swap_modules.split(",") if name not in MODULES]:
        yield f"--swap-modules has {unknown}. Choose from {', '.join(MODULES)}."
    if not WITHOUT_TE_OR_APEX.holds():
        yield (
            "--swap-attention would hide the weights' main gradients from Transformer Engine's and "
            "Apex's layers. Use --fine-grained-activation-offloading."
        )


@feature.wrap(
    "megatron.core.transformer.transformer_layer:TransformerLayer.forward",
    "Upstream's activation offloading needs Transformer Engine.",
)
def swap_saved_tensors(original: Callable, self: Any, hidden_states: Any) -> Any:
    if not self.config.swap_attention:
        return original()
    from mindspeed_adapter.layers.swap import run_swapping

    modules = [getattr(self, MODULES[name]) for name in set(self.config.swap_modules.split(","))]
    return run_swapping(original, modules, hidden_states)


@feature.wrap(
    "megatron.core.transformer.transformer_block:TransformerBlock.__init__",
    "Upstream ignores a count of layers to recompute that comes with no granularity. Its "
    "recomputed MLP returns the bias itself, whose backward then never ends.",
)
def recompute_first_mlps(original: Callable, self: Any) -> None:
    from mindspeed_adapter.layers.recompute import turn_to_recompute

    original()
    if self.config.swap_attention and self.config.recompute_granularity is None:
        count = self.config.recompute_num_layers or 0
        for index, layer in enumerate(self.layers):
            if turn_to_recompute(self.config, index, self.vp_stage) < count:
                layer.recompute_mlp = True
    for layer in self.layers:
        if getattr(layer, "recompute_mlp", False):
            layer.mlp.register_forward_hook(_copy_bias)


def _copy_bias(module: Any, inputs: Any, result: tuple) -> tuple:
    output, bias = result
    return output, None if bias is None else bias.clone()
