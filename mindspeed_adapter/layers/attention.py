"""Megatron's core attention, on the flash operator."""

from contextlib import nullcontext
from typing import Any

from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.ops.attention import attention

CAUSAL = (AttnMaskType.causal, AttnMaskType.padding_causal, AttnMaskType.causal_bottom_right)


class FlashAttention(MegatronModule):
    """Stands where Megatron's `DotProductAttention` does, and has no parameters."""

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        cp_comm_type: str | None = None,
        pg_collection: Any = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
    ) -> None:
        super().__init__(config)
        if config.context_parallel_size > 1:
            raise AdapterError("Context parallelism needs Transformer Engine's attention.")
        self.attn_mask_type = attn_mask_type
        width = k_channels or config.kv_channels
        self.scale = width**-0.5 if softmax_scale is None else softmax_scale
        self.pad_value = not config.mla_fa_without_pad
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.window = None
        if is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        ):
            self.window = config.window_size[0] if config.window_size[0] >= 0 else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """query: [S, B, N, D]. key: [Sk, B, G, D]. value: [Sk, B, G, Dv]. Returns [S, B, N * Dv].

        A mask (True = hidden) hides keys on top of what the mask type hides.
        """
        if attention_bias is not None or packed_seq_params is not None:
            raise AdapterError(
                "The adapter's attention takes no attention bias and no packed sequences. "
                "To keep documents apart, pass an attention mask."
            )
        # With a KV cache Megatron says `no_mask` for one query, which causal handles alike.
        causal = self.attn_mask_type in CAUSAL or attn_mask_type in CAUSAL
        dropout = self.dropout if self.training else 0.0
        # Each tensor-parallel rank has other heads, so it needs other dropout masks. Under
        # sequence parallelism the whole block runs on that generator already.
        forks = dropout > 0 and not self.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if forks else nullcontext():
            out = attention(
                query,
                key,
                value,
                scale=self.scale,
                causal=causal,
                window=self.window,
                mask=attention_mask,
                dropout=dropout,
                pad_value=self.pad_value,
            )
        return out.flatten(2)
