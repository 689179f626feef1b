"""The forward pass of Megatron's MLP, with fused gates and activation recomputation."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from mindspeed_adapter.layers.recompute import through
from mindspeed_adapter.ops.geglu import geglu
from mindspeed_adapter.ops.swiglu import swiglu


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


GATED: dict[Any, Callable] = {
    F.silu: swiglu,
    F.gelu: geglu,
    gelu_tanh: partial(geglu, approximate="tanh"),
}


def mlp_forward(
    upstream: Callable, mlp: MLP, hidden: Tensor, scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """`upstream` is the call of `MLP.forward`. hidden: [..., H]. scale: [...], from a router."""
    config = mlp.config
    is_fused = (
        config.use_fused_swiglu
        and config.gated_linear_unit
        and mlp.activation_func in GATED
        and config.activation_func_clamp_value is None
        and config.glu_linear_offset == 0
        # Megatron's fused GELU is the tanh form, whatever the function.
        and not (mlp.activation_func is F.gelu and config.bias_activation_fusion)
    )
    # Megatron adds an expert's bias in place, which autograd refuses.
    has_expert_bias = scale is not None and config.add_bias_linear
    if not (is_fused or config.recompute_activation_function or has_expert_bias):
        return upstream()

    activate = partial(_upstream_activation, upstream, mlp)
    if is_fused:
        activate = partial(_fused, GATED[mlp.activation_func])
    inputs, discards = (*mlp.linear_fc1(hidden), scale), config.recompute_activation_function
    out, bias = through(mlp.linear_fc2, activate, *inputs, discards=discards)
    if scale is not None and bias is not None:
        return out + (bias * scale[..., None]).to(out.dtype), None
    return out, bias


def _fused(gated: Callable, x: Tensor, bias: Tensor | None, scale: Tensor | None) -> Tensor:
    out = gated(x if bias is None else x + bias)
    return out if scale is None else (out * scale[..., None]).to(out.dtype)


class _Passthrough(torch.nn.Module):
    def __init__(self, bias: Tensor | None = None) -> None:
        super().__init__()
        self.held = (bias,)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x, *self.held


def _upstream_activation(
    upstream: Callable, mlp: MLP, x: Tensor, bias: Tensor | None, scale: Tensor | None
) -> Any:
    """Megatron's many activations are reached by running its MLP with no linear layers."""
    bare = SimpleNamespace(
        config=mlp.config,
        activation_func=mlp.activation_func,
        linear_fc1=_Passthrough(bias),
        linear_fc2=_Passthrough(),
    )
    return upstream(self=bare, hidden_states=x, per_token_scale=scale)[0]
