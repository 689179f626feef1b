"""A Megatron language model's per-token losses, from the fused operators."""

from collections.abc import Callable
from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.parallel.vocab_loss import cross_entropy, hide_padding, linear_cross_entropy
from mindspeed_adapter.patching.swap import swapped


def real_tokens(rows: int) -> int | None:
    """How many of a launch's vocabulary `rows` stand for tokens."""
    return script_flag("unpadded_vocab_size") if rows == script_flag("padded_vocab_size") else None


def loss_from_logits(upstream: Callable, model: Any, labels: Tensor, logits: Tensor) -> Any:
    """labels: [B, S]. logits: [S, B, V / TP], or [S, B, V] once gathered. Returns [B, S]."""
    rows = getattr(model, "vocab_size", 0)
    group = None if logits.shape[-1] == rows else model.tp_group
    hide_padding(logits, real_tokens(rows), group)
    if not model.config.use_fused_cross_entropy:
        return upstream()
    return cross_entropy(logits, labels.T, group).T.contiguous()


def loss_in_chunks(*, output_layer: Any, labels: Tensor, **given: Any) -> Tensor:
    """An `output_processor` for `GPTModel`. labels: [B, S]. Returns [B, S]."""
    config, real = output_layer.config, real_tokens(output_layer.output_size)
    chunk, cap = config.loss_chunk_size, config.output_logit_softcapping

    def losses(hidden: Tensor, weight: Tensor, group: Any) -> Tensor:
        return linear_cross_entropy(hidden, weight, labels.T, chunk, group, cap, real)

    return through_output_layer(losses, output_layer=output_layer, **given).T.contiguous()


def through_output_layer(
    function: Callable[[Tensor, Tensor, Any], Tensor],
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    **_: Any,
) -> Tensor:
    """`function(hidden [S, B, H], weight [V / TP, H], group)` in place of the layer's matmul."""
    group, config = output_layer.tp_group, output_layer.config

    def project(
        input: Tensor, weight: Tensor, sequence_parallel: bool, allreduce_dgrad: bool, **_: Any
    ) -> Tensor:
        if sequence_parallel:
            input = tensor_parallel.gather_from_sequence_parallel_region(input, group=group)
        elif allreduce_dgrad:
            input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=group)
        # The layer has no bias, so scaling its input scales the logits. `function` caps them.
        return function(input * config.mup_output_mult if config.use_mup else input, weight, group)

    # The layer itself is called, because its hook waits for an overlapped parameter gather.
    with swapped(output_layer, _forward_impl=project):
        return output_layer(hidden_states, weight=output_weight, runtime_gather_output=False)[0]
