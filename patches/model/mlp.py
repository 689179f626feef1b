"""Fused SwiGLU, and recomputing the activation function."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import Feature

feature = Feature("mlp")

feature.switch("--use-fused-swiglu", "Fused SwiGLU and GeGLU.", config="model")
feature.flag("--no-bias-swiglu-fusion", "`--no-use-fused-swiglu`.", status="alias")
feature.toggle(
    "--recompute-activation-function",
    "Drop the activation function's output after use, and compute it again for backward.",
    config="model",
)


@feature.translate
def follow_swiglu_switch(args: Namespace) -> None:
    args.use_fused_swiglu = args.bias_swiglu_fusion = (
        args.use_fused_swiglu and args.bias_swiglu_fusion
    )
    if args.num_experts and not args.quick_geglu:  # That fusion cannot weigh an expert's output.
        args.bias_gelu_fusion = False


@feature.wrap(
    "megatron.core.transformer.mlp:MLP.forward",
    "Run the fused SwiGLU, and recompute the activation, in dense and expert MLPs alike.",
    retire="The MLP's activation is a submodule of the spec.",
)
def fused_forward(
    original: Callable,
    self: Any,
    hidden_states: Any,
    per_token_scale: Any,
    padding_mask: Any = None,
) -> Any:
    """Only a router reads the `padding_mask` that layers pass to any MLP."""
    from mindspeed_adapter.layers.mlp import mlp_forward

    return mlp_forward(original, self, hidden_states, per_token_scale)
