"""A residual sum and the norm that follows it, in one kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from torch import Tensor

from mindspeed_adapter.layers.norm import Norm


def fuse_residuals(block: Any) -> None:
    """Tell each of a `TransformerBlock`'s residual sums which norm reads it."""
    config = block.config
    # A norm that is recomputed would run twice, and one that is swapped would escape its hooks.
    is_elsewhere = config.recompute_norm or config.recompute_granularity == "full"
    is_elsewhere = is_elsewhere or config.swap_attention
    if is_elsewhere or not config.use_fused_rmsnorm or config.layernorm_zero_centered_gamma:
        return
    following = [getattr(layer, "input_layernorm", None) for layer in block.layers[1:]]
    for layer, last in zip(block.layers, [*following, block.final_layernorm], strict=False):
        if getattr(layer, "recompute_input_layernorm", True) or layer.recompute_pre_mlp_layernorm:
            continue
        for name, norm in {"self_attn_bda": layer.pre_mlp_layernorm, "mlp_bda": last}.items():
            is_plain = isinstance(norm, Norm) and norm.bias is None
            if is_plain and getattr(layer, name) is get_bias_dropout_add:
                setattr(layer, name, partial(_bias_dropout_add, norm))


def _bias_dropout_add(norm: Norm, training: bool, fused: bool) -> Callable:
    def add(x_with_bias: tuple[Tensor, Any], residual: Tensor, prob: float) -> Tensor:
        x, bias = x_with_bias
        is_sum = bias is None and not (training and prob) and torch.is_grad_enabled()
        if is_sum and x.dtype == residual.dtype == norm.weight.dtype:
            return norm(x, residual)  # As a module, so that it waits for a parameter gather.
        return get_bias_dropout_add(training, fused)(x_with_bias, residual, prob)

    return add
