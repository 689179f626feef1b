"""The indexer, which chooses each query's keys and learns from the attention that they get."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossLoggingHelper
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from mindspeed_adapter.indexers import count_indexers
from mindspeed_adapter.layers import router_statistics
from mindspeed_adapter.layers.objective import summed
from mindspeed_adapter.layers.te.linear import whole_linear
from mindspeed_adapter.layers.whole_sequence import WholeSequence
from mindspeed_adapter.ops.indexer import choose_keys, indexer_loss


def log_loss(config: Any, loss: Tensor, layer_number: int) -> None:
    layers = config.num_layers + (config.mtp_num_layers or 0)
    loss = loss * layers / max(count_indexers(config), 1)  # Megatron takes the mean of all layers.
    save = DSAIndexerLossLoggingHelper.save_loss_to_tracker
    has_raw = "raw_loss" in inspect.signature(save).parameters
    raw = {"raw_loss": loss / config.dsa_indexer_loss_coeff} if has_raw else {}
    save(loss, layer_number, layers, **raw)


class Indexer(MegatronModule):
    """A subclass makes the keys. Under sequence parallelism, a rank chooses for its own tokens."""

    ratio = 1

    def __init__(self, config: Any, group: Any, layer_number: int) -> None:
        super().__init__(config)
        self.tp_group, self.layer_number = group, layer_number
        heads, width = config.dsa_indexer_n_heads, config.dsa_indexer_head_dim
        self.linear_wq_b = whole_linear(config, group, config.q_lora_rank, heads * width)
        self.linear_weights_proj = whole_linear(config, group, config.hidden_size, heads)

    def keys(self, hidden: Tensor, sequence: WholeSequence, rotate: Callable) -> Tensor:
        """The whole sequence's: [T, B, D]."""
        raise NotImplementedError

    def forward(
        self, hidden: Tensor, q_latent: Tensor, sequence: WholeSequence, rotate: Callable
    ) -> tuple[Tensor, tuple | None]:
        """`rotate` takes the hidden states' tokens.

        Returns indices [S / CP, B, K], and what `attach_loss` needs if the indexer is learning.
        """
        config, hidden = self.config, hidden.detach()
        heads, width = config.dsa_indexer_n_heads, config.dsa_indexer_head_dim
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.training):
            q = rotate(self.linear_wq_b(q_latent.detach())[0].unflatten(2, (heads, width)))
            w = self.linear_weights_proj(hidden)[0].float() * (heads * width) ** -0.5
            k = self.keys(hidden, sequence, rotate)
        spans = sequence.own_spans(self.ratio)
        indices = choose_keys(q, k, w, spans, config.dsa_indexer_topk, self.ratio)
        return sequence.over_tp(indices), (q, k, w, indices) if q.requires_grad else None

    def attach_loss(
        self, out: Tensor, chosen: tuple, attention: Tensor, sequence: WholeSequence, padding: Any
    ) -> Tensor:
        """attention: [S / CP, B, K], of this rank's heads. The loss is a mean over real tokens."""
        config, groups = self.config, (sequence.cp, sequence.sp)
        q, k, w, indices = chosen
        losses = indexer_loss(q, k, w, indices, sequence.own(summed(attention, sequence.tp)))
        real = torch.ones_like(losses) if padding is None else (~padding.T).to(losses)
        loss, count = config.dsa_indexer_loss_coeff * (losses * real).sum(), real.sum()
        sums = torch.stack((loss.detach(), count))
        for group in filter(None, groups):
            sums = summed(sums, group)
        mean = loss / (count := sums[1].clamp(min=1))
        log_loss(config, sums[0] / count, self.layer_number)
        if config.calculate_per_token_loss:
            return MoEAuxLossAutoScaler.apply(out, loss * router_statistics.trained_share)
        return MoEAuxLossAutoScaler.apply(out, mean)
