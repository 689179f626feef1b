"""MindSpeed-LLM's multi-token prediction: each depth reads a state before its final norm."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.errors import AdapterError


def predict_before_final_norms(model: Any) -> None:
    """The norms hand on their inputs, and are applied to what the prediction block returns."""
    if not getattr(model, "mtp_process", False):
        return
    if model.decoder.final_layernorm is None or not model.post_process:
        raise AdapterError(
            "--mtp-before-final-norm needs the last layer and MTP on the last stage."
        )
    depths = [layer.final_layernorm for layer in model.mtp.layers]
    norms = [model.decoder.final_layernorm, *depths * (model.config.mtp_num_layers // len(depths))]
    for norm in set(norms):
        norm.register_forward_hook(lambda module, inputs, output: inputs[0])

    def apply_norms(block: Any, inputs: Any, states: Tensor) -> Tensor:
        """states: [(1 + depths) * S, B, H]."""
        pairs = zip(norms, states.chunk(len(norms)), strict=True)
        return torch.cat([norm.forward(state) for norm, state in pairs])

    model.mtp.register_forward_hook(apply_norms)
