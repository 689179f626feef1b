"""LongCat's layer, and its experts that return their input."""

import copy
import threading
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from mindspeed_adapter.layers.provider import layer_submodules

# What a later step of the same pass adds. Another micro-batch's pass may run in another thread.
_waiting = threading.local()


def _hold(output_and_bias: tuple, residual: Tensor, dropout: float) -> Tensor:
    _waiting.shortcut = output_and_bias
    return residual


class ShortcutLayer(TransformerLayer):
    """Two dense layers. Experts read the first one's MLP's input, and are added after the second.

    The base class has the first attention and the experts.
    """

    def __init__(self, config: Any, submodules: Any, **options: Any) -> None:
        if config.num_zero_experts:
            experts = replace(submodules.mlp.keywords["submodules"], router=ZeroExpertRouter)
            submodules = replace(submodules, mlp=partial(ZeroExpertLayer, submodules=experts))
        super().__init__(config=config, submodules=submodules, **options)
        dense = layer_submodules(None, False, config.qk_layernorm, False, True)
        self.dense_mlp = dense.mlp(
            config=self.config, pg_collection=self.pg_collection, is_mtp_layer=False
        )
        self.second = TransformerLayer(config=config, submodules=dense, **options)
        self.second.self_attention.layer_number += config.num_layers  # Its key in a KV cache.
        self.mlp_bda = lambda *_: _hold

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple:
        hidden, _ = super().forward(hidden_states, *args, **kwargs)
        shortcut = _waiting.__dict__.pop("shortcut")
        add = get_bias_dropout_add(self.training, self.config.bias_dropout_fusion)
        # The norm runs again, since its first output may have been dropped until backward.
        hidden = add(self.dense_mlp(self.pre_mlp_layernorm(hidden)), hidden, self.hidden_dropout)
        hidden, context = self.second(hidden, *args, **kwargs)
        return add(shortcut, hidden, self.hidden_dropout), context


class ZeroExpertRouter(TopKRouter):
    """It chooses among, and balances, both kinds of experts. It returns only the real ones."""

    def __init__(self, config: Any, **options: Any) -> None:
        self.real_experts, config = config.num_moe_experts, copy.copy(config)
        config.num_moe_experts += config.num_zero_experts
        super().__init__(config=config, **options)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        probs, chosen = super().forward(*args, **kwargs)
        real = probs[:, : self.real_experts].contiguous()
        vars(real)["of_zero_experts"] = probs[:, self.real_experts :].sum(1)
        return real, chosen[:, : self.real_experts].contiguous()


class ZeroExpertLayer(MoELayer):
    """No token is sent to an expert that would return it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Megatron's dispatcher counts its rows only under a capacity, whose size it never reads.
        self.token_dispatcher.config = config = copy.copy(self.token_dispatcher.config)
        config.moe_expert_capacity_factor = config.moe_expert_capacity_factor or 1.0

    def route(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple:
        probs, chosen = super().route(hidden_states, *args, **kwargs)
        weights = vars(probs).pop("of_zero_experts").view(*hidden_states.shape[:2], 1)
        _waiting.returned = hidden_states * weights.to(hidden_states.dtype)
        return probs, chosen

    def postprocess(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().postprocess(*args, **kwargs) + _waiting.__dict__.pop("returned")
