"""Hyper-connections: several residual streams, mixed around each sublayer, as in DeepSeek-V4.

Between layers the streams lie side by side, as [S, B, n * H].
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerLayer
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.norm import Norm, normalize
from mindspeed_adapter.layers.sharded import Sharded
from mindspeed_adapter.layers.te.linear import whole_linear
from mindspeed_adapter.ops.dispatch import recomputed
from mindspeed_adapter.patching.swap import swapped


class Mixer(Sharded):
    """Learned weights of the streams: n for each of `kinds`."""

    def __init__(self, config: Any, group: Any, rows: int, kinds: int) -> None:
        super().__init__(config, group)
        self.fn = self.parameter(config.init_method, rows, config.hc_mult * config.hidden_size)
        self.base = self.parameter(torch.nn.init.zeros_, rows)
        self.scale = self.parameter(torch.nn.init.ones_, kinds)

    def forward(self, streams: Tensor) -> tuple[Tensor, ...]:
        """Their weighted sum [S, B, H] and, around a sublayer, the weights for `_write`."""
        return recomputed(_read, self.config, streams, self.fn, self.base, self.scale)


def _read(config: Any, streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor) -> tuple:
    count, eps, wide = config.hc_mult, config.hc_eps, streams.float()
    logits = F.linear(F.rms_norm(wide, fn.shape[1:], None, config.layernorm_epsilon), fn.float())
    sizes = (count, count, count * count)[: len(scale)]
    parts = zip(logits.split(sizes, -1), scale.float(), base.float().split(sizes), strict=True)
    reads, *others = (x * factor + bias for x, factor, bias in parts)
    summed = ((reads.sigmoid() + eps)[..., None] * wide.unflatten(2, (count, -1))).sum(2)
    if not others:
        return (summed,)
    mix = others[1].unflatten(2, (count, count)).softmax(-1) + eps
    for dim in [-2, *[-1, -2] * (config.hc_sinkhorn_iters - 1)]:  # To a doubly stochastic matrix.
        mix = mix / (mix.sum(dim, keepdim=True) + eps)
    return tuple(x.to(streams.dtype) for x in (summed, 2 * others[0].sigmoid(), mix))


def _write(output: Tensor, streams: Tensor, writes: Tensor, mix: Tensor) -> Tensor:
    mixed = mix.mT @ streams.unflatten(2, (writes.shape[2], -1))
    return torch.addcmul(mixed, writes[..., None], output[:, :, None]).flatten(2)


class HyperLayer(TransformerLayer):
    """Megatron's layer runs on the streams' sums, and its residual sums write to the streams."""

    def __init__(self, config: Any, *args: Any, is_hashed: bool, **kwargs: Any) -> None:
        if is_hashed:  # Its experts cannot be balanced, or chosen again without the tokens.
            config = copy.copy(config)
            config.moe_router_load_balancing_type, config.moe_aux_loss_coeff = "none", 0.0
            config.moe_zero_memory = "disable"
            config.recompute_modules = [x for x in config.recompute_modules or () if x != "moe"]
        super().__init__(config, *args, **kwargs)
        self.is_hashed, sizes = is_hashed, ((2 + config.hc_mult) * config.hc_mult, 3)
        self.hc_attn = Mixer(config, self.pg_collection.tp, *sizes)
        self.hc_ffn = Mixer(config, self.pg_collection.tp, *sizes)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        streams = hidden_states
        if streams.shape[2] == self.config.hidden_size:  # The embeddings.
            streams = streams.repeat(1, 1, self.config.hc_mult)
        summed, *weights = self.hc_attn(streams)
        pending = [(streams, *weights)]

        def add(is_last: bool, output_and_bias: tuple, _: Tensor, dropout: float) -> Tensor:
            output = F.dropout(output_and_bias[0], dropout, self.training)
            streams = _write(output, *pending.pop())
            if is_last:
                return streams
            summed, *weights = self.hc_ffn(streams)
            pending.append((streams, *weights))
            return summed

        def get_add(is_last: bool) -> Callable:
            return lambda *settings: partial(add, is_last)

        if self.is_hashed:
            self._choose_experts(kwargs["attention_bias"].tokens)
        with swapped(self, self_attn_bda=get_add(False), mlp_bda=get_add(True)):
            return super().forward(summed, *args, **kwargs)

    def _choose_experts(self, tokens: Tensor | None) -> None:
        if tokens is None:
            raise AdapterError("Hashed routing needs token ids, and the model was given none.")
        tokens, group = tokens.T, self.pg_collection.tp
        if self.config.sequence_parallel:
            tokens = tokens.chunk(group.size())[group.rank()]
        self.recompute_mlp = False
        self.mlp.router.hashed = self.mlp.router.tid2eid.index_select(0, tokens.flatten())


class HyperHead(Norm):
    """A final norm that first merges the streams."""

    def __init__(self, config: Any, group: Any) -> None:
        super().__init__(config, config.hidden_size, config.layernorm_epsilon)
        self.hc_head = Mixer(config, group, config.hc_mult, 1)

    def forward(self, x: Tensor, residual: None = None) -> Tensor:  # type: ignore[override]
        # In fp32: the norm undoes most of what the streams' weights do, and bf16 loses the rest.
        merged = normalize(self.config, self.weight.float(), self.bias, self.eps, *self.hc_head(x))
        return merged.to(x.dtype)


def connect_streams(model: Any, vocabulary: int) -> None:
    """Complete a new model's ends, and start its tables of experts as a round robin."""
    config, group = model.config, model.pg_collection.tp
    if model.decoder.final_layernorm is not None:
        model.decoder.final_layernorm = HyperHead(config, group)
    for router in (layer.mlp.router for layer in model.decoder.layers if layer.is_hashed):
        table = torch.arange(vocabulary)[:, None] + torch.arange(config.moe_router_topk)
        vars(router).pop("tid2eid", None)
        router._non_persistent_buffers_set.add("expert_bias")  # Megatron updates it, unread.
        router.register_buffer("tid2eid", (table % config.num_moe_experts).to(router.weight.device))
    for depth in model.mtp.layers if getattr(model, "mtp_process", False) else ():
        depth.eh_proj, depth.final_layernorm = None, HyperHead(config, group)
        depth.e_proj, depth.h_proj = (
            whole_linear(config, group, config.hidden_size, config.hidden_size) for _ in "eh"
        )
        depth._concat_embeddings = partial(_add_embeddings, depth)


def _add_embeddings(depth: Any, streams: Tensor, embeddings: Tensor) -> Tensor:
    each = depth.h_proj(depth.hnorm(streams.unflatten(2, (-1, embeddings.shape[2]))))[0]
    return (each + depth.e_proj(depth.enorm(embeddings))[0][:, :, None]).flatten(2)
