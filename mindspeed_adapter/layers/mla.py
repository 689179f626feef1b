"""Multi-latent attention, with Megatron's parameter names and Transformer Engine's sharding."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import apply_rotary_pos_emb
from megatron.core.transformer import MLATransformerConfig, build_module
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.multi_latent_attention import (
    MLASelfAttentionSubmodules,
    MultiLatentAttention,
)
from torch import Tensor

from mindspeed_adapter.layers.overlapped_linear import column_by_block
from mindspeed_adapter.layers.recompute import CheckpointWithoutOutput, through
from mindspeed_adapter.layers.rope import rotate
from mindspeed_adapter.layers.te.linear import whole_linear
from mindspeed_adapter.layers.token_layout import get_cu_seqlens, packed_freqs
from mindspeed_adapter.patching.swap import swapped


class MLASelfAttention(MultiLatentAttention):
    """Supplies the queries, keys and values. The base class attends, and projects the output.

    The down-projections are whole on every rank, and the up-projections are split by head.
    """

    def __init__(
        self,
        config: MLATransformerConfig,
        submodules: MLASelfAttentionSubmodules,
        layer_number: int,
        attn_mask_type: AttnMaskType = AttnMaskType.causal,
        **options: Any,
    ) -> None:
        super().__init__(config, submodules, layer_number, attn_mask_type, "self", **options)
        hidden, q_rank, kv_rank = config.hidden_size, config.q_lora_rank, config.kv_lora_rank
        self.recompute_up_proj |= config.recompute_mla_up_proj

        whole = partial(whole_linear, config, self.tp_group, hidden)

        def to_heads(spec: Any, input_size: int, width: int) -> Any:
            return build_module(
                spec,
                input_size,
                config.num_attention_heads * width,
                config=config,
                init_method=config.init_method,
                bias=False,
                tp_group=self.tp_group,
            )

        def norm(spec: Any, size: int) -> Any:
            return build_module(
                spec, config=config, hidden_size=size, eps=config.latent_norm_epsilon
            )

        if q_rank is None:
            self.linear_q_proj = to_heads(submodules.linear_q_proj, hidden, self.q_head_dim)
        else:
            self.linear_q_down_proj = whole(q_rank)
            self.linear_q_up_proj = to_heads(submodules.linear_q_up_proj, q_rank, self.q_head_dim)
        self.linear_kv_down_proj = whole(kv_rank + config.qk_pos_emb_head_dim)
        self.linear_kv_up_proj = to_heads(
            submodules.linear_kv_up_proj, kv_rank, config.qk_head_dim + config.v_head_dim
        )
        if q_rank is not None:
            self.q_layernorm = norm(submodules.q_layernorm, q_rank)
            # Megatron sums any `q_layernorm` over TP, as befits a norm on each rank's own heads.
            # Without sequence parallelism, every rank has this one's whole gradient already.
            for parameter in self.q_layernorm.parameters():
                vars(parameter)["average_gradients_across_tp_domain"] = not config.sequence_parallel
        self.kv_layernorm = norm(submodules.kv_layernorm, kv_rank)

    def get_query_key_value_tensors(
        self,
        hidden_states: Tensor,
        key_value_states: Tensor | None = None,
        position_ids: Tensor | None = None,
        packed_seq_params: Any = None,
        inference_context: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """hidden_states: [S, B, H], or [S / TP, B, H] under sequence parallelism.

        Returns query and key [S, B, N / TP, D + R], value [S, B, N / TP, Dv], and the two latents.
        """
        config, q_latent = self.config, hidden_states
        if config.q_lora_rank is not None:
            q_latent = self.linear_q_down_proj(hidden_states)[0]
        kv_latent, shared_key = self.linear_kv_down_proj(hidden_states)[0].split(
            (config.kv_lora_rank, config.qk_pos_emb_head_dim), -1
        )
        # Every head reads the rotary key, so either call sums its gradient over the ranks.
        if config.sequence_parallel:
            share = tensor_parallel.gather_from_sequence_parallel_region
        else:
            share = tensor_parallel.copy_to_tensor_model_parallel_region
        if self.tp_group.size() > 1:
            shared_key = share(shared_key, group=self.tp_group)

        length = len(shared_key)
        freqs, mscale = self._freqs(hidden_states, length, inference_context, packed_seq_params)
        inputs = (q_latent, kv_latent, shared_key, freqs, mscale)
        if self.recompute_up_proj:
            self.qkv_up_checkpoint = CheckpointWithoutOutput()  # The base class discards it.
            query, key, value = self.qkv_up_checkpoint.checkpoint(self._expand, *inputs)
        else:
            query, key, value = self._expand(*inputs)
        return query, key, value, q_latent, kv_latent

    def _freqs(
        self, hidden_states: Tensor, length: int, context: Any, pack: Any
    ) -> tuple[Tensor, float]:
        """This rank's angles, [length, 1, 1, R], and YaRN's multiplier."""
        rotary = self.rotary_pos_emb
        cu_seqlens = get_cu_seqlens(pack)
        rows = rotary.get_rotary_seq_len(context, None, hidden_states, self.config, pack)
        made = rotary(rows, packed_seq=cu_seqlens is not None)
        freqs, mscale = made if self.config.rope_type == "yarn" else (made, 1.0)
        if cu_seqlens is not None:
            return packed_freqs(freqs, length, cu_seqlens, self.pg_collection.cp), mscale
        start = 0 if context is None else context.sequence_len_offset
        return freqs[start : start + length], mscale

    def _expand(
        self, q_latent: Tensor, kv_latent: Tensor, shared_key: Tensor, freqs: Tensor, mscale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        config, heads = self.config, self.num_attention_heads_per_partition
        widths = (config.qk_head_dim, config.qk_pos_emb_head_dim)
        if config.q_lora_rank is None:
            q_plain, q_rotary = self._by_head(self.linear_q_proj, q_latent, widths)
        else:
            q_plain, q_rotary = self._project("q", q_latent, widths)
        widths = (config.qk_head_dim, config.v_head_dim)
        k_plain, value = self._project("kv", kv_latent, widths)
        k_rotary = self._rotate(shared_key.unsqueeze(2), freqs, mscale).expand(-1, -1, heads, -1)
        query = torch.cat((q_plain, self._rotate(q_rotary, freqs, mscale)), -1)
        return query, torch.cat((k_plain, k_rotary), -1), value.contiguous()

    def _project(self, name: str, latent: Tensor, widths: tuple) -> list[Tensor]:
        norm, linear = getattr(self, f"{name}_layernorm"), getattr(self, f"linear_{name}_up_proj")
        if getattr(self.config, f"enable_mla_scale_{name}_lora"):
            norm = partial(_scaled, norm, (self.config.hidden_size / latent.shape[-1]) ** 0.5)
        # With no norm to copy it, a slice would reach the all-gather, and HCCL refuses one.
        latent = latent if self.config.qk_layernorm else latent.contiguous()
        by_head = partial(self._by_head, linear, widths=widths)
        return through(by_head, norm, latent, discards=self.config.recompute_norm)

    def _by_head(self, linear: Any, x: Tensor, widths: tuple) -> list[Tensor]:
        """The layer's output, as one [S, B, N / TP, width] for each of a head's two blocks."""
        heads = (self.num_attention_heads_per_partition, -1)
        if not self.config.mla_mm_split or hasattr(linear, "lora_A"):
            return list(linear(x)[0].unflatten(2, heads).split(widths, -1))
        # The layer itself is called, because its hook waits for an overlapped parameter gather.
        with swapped(linear, _forward_impl=partial(column_by_block, linear, widths)):
            return [block.unflatten(2, heads) for block in linear(x)[0]]

    def _rotate(self, x: Tensor, freqs: Tensor, mscale: float) -> Tensor:
        """Rotate adjacent channels. Megatron also moves them apart, which changes no score."""
        if self.config.use_fused_rotary_pos_emb:
            return rotate(x, freqs, mscale, interleaved=True, from_halves=True)
        group = self.pg_collection.cp
        return apply_rotary_pos_emb(x, freqs, self.config, None, mscale, group, True)


def _scaled(norm: Any, scale: float, latent: Tensor) -> Tensor:
    return norm(latent) * scale


def share_rotary(model: torch.nn.Module) -> None:
    """Give a model's MLA layers one rotary module, so that they compute and keep one table."""
    layers = [module for module in model.modules() if isinstance(module, MLASelfAttention)]
    for layer in layers:
        if layer.config is layers[0].config:
            layer.rotary_pos_emb = layers[0].rotary_pos_emb
