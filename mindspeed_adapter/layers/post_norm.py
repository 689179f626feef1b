"""A transformer layer that also normalises what attention and the MLP put out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from megatron.core.transformer import TransformerLayer

from mindspeed_adapter.layers.norm import Norm


class PostNormLayer(TransformerLayer):
    """The two norms have MindSpeed-LLM's names, and run before dropout and the residual sum."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = (self.config, self.config.hidden_size, self.config.layernorm_epsilon)
        self.post_attn_norm, self.post_mlp_layernorm = Norm(*sizes), Norm(*sizes)
        self.self_attn_bda: Callable = partial(_normed, self.post_attn_norm, self.self_attn_bda)
        self.mlp_bda: Callable = partial(_normed, self.post_mlp_layernorm, self.mlp_bda)


def _normed(norm: Norm, get_add: Callable, *settings: bool) -> Callable:
    def add(output_and_bias: tuple, *rest: Any) -> Any:
        output, bias = output_and_bias
        return get_add(*settings)((norm(output if bias is None else output + bias), None), *rest)

    return add
