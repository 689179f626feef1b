"""Megatron's core attention, on the flash operator."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

from megatron.core import mpu
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from megatron.core.utils import get_pg_size, get_tensor_model_parallel_group_if_none
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.sharded import Sharded
from mindspeed_adapter.layers.token_layout import check_documents, get_cu_seqlens, token_layout
from mindspeed_adapter.ops.attention import attention
from mindspeed_adapter.ops.attention_tiles import Options
from mindspeed_adapter.parallel.algorithms import comm_type, ulysses_degree
from mindspeed_adapter.parallel.context import CommType, context_parallel_attention
from mindspeed_adapter.parallel.layout import TokenLayout

CAUSAL = (AttnMaskType.causal, AttnMaskType.padding_causal, AttnMaskType.causal_bottom_right)


def is_flash(config: Any) -> bool:
    return config.use_flash_attn and config.attention_backend.name not in ("unfused", "local")


class CoreAttention:
    """Builds what the config asks for. A class, since `build_module` does not call a function."""

    def __new__(cls, config: Any, *args: Any, **options: Any) -> Any:
        if is_flash(config):
            return FlashAttention(config, *args, **options)
        # MLA passes its head widths, which Megatron's class does not take. Its output needs one.
        options.pop("k_channels", None)
        width = options.pop("v_channels", config.kv_channels)
        plain = DotProductAttention(config, *args, **options)
        plain.hidden_size_per_partition = plain.num_attention_heads_per_partition * width
        return plain


class FlashAttention(Sharded):
    """Stands where Megatron's `DotProductAttention` does."""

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
        super().__init__(
            config,
            pg_collection.tp if pg_collection else get_tensor_model_parallel_group_if_none(None),
        )
        heads = config.num_attention_heads // config.tensor_model_parallel_size
        self.softmax_offset: Tensor | None = None
        if config.softmax_type == "learnable":
            self.softmax_offset = self.parameter(config.init_method, heads, is_split=True)
        kind, self.group = comm_type(config, cp_comm_type), None
        degree, overlap = ulysses_degree(config, kind), config.use_cp_send_recv_overlap
        self.cp_comm_type = CommType(
            degree, kind == "all_gather", overlap, config.use_fused_ring_attention_update
        )
        if config.context_parallel_size > 1:
            self.group = pg_collection.cp if pg_collection else mpu.get_context_parallel_group()
            if get_pg_size(self.group) != config.context_parallel_size:
                raise AdapterError(
                    f"The config's context_parallel_size is {config.context_parallel_size}, but "
                    f"the group has {get_pg_size(self.group)} ranks. Give both the same size."
                )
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

        A packed sequence has no B axis. A mask (True = hidden) hides keys on top of what the mask
        type hides.
        """
        if attention_bias is not None:
            raise AdapterError("The adapter's attention takes no attention bias.")
        # With a KV cache Megatron says `no_mask` for one query, which causal handles alike.
        causal = self.attn_mask_type in CAUSAL or attn_mask_type in CAUSAL
        dropout = self.dropout if self.training else 0.0
        options = Options(self.scale, dropout, self.pad_value, self.config.attn_logit_softcapping)
        is_flat = query.dim() == 3
        if is_flat:
            query, key, value = query[:, None], key[:, None], value[:, None]
        if packed_seq_params is None and attention_mask is None:
            check_documents(self.config, self.training)
        attend: Callable[..., Tensor]
        sinks = self.softmax_offset
        if self.config.softmax_type == "off-by-one":
            sinks = query.new_zeros(query.shape[2])
        if packed_seq_params is None and self.group is None and sinks is None:
            attend = partial(attention, mask=attention_mask, **asdict(options))
        else:
            layout = self._layout(query, key, attention_mask, packed_seq_params, causal)
            attend = partial(
                context_parallel_attention,
                group=self.group,
                layout=layout,
                cp_comm_type=self.cp_comm_type,
                options=options,
                sinks=sinks,
            )
        # Each tensor-parallel rank has other heads, so it needs other dropout masks. Under
        # sequence parallelism the whole block runs on that generator already.
        forks = options.dropout > 0 and not self.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if forks else nullcontext():
            out = attend(query, key, value, causal=causal, window=self.window)
        return out.flatten(1 if is_flat else 2)

    def _layout(
        self, query: Tensor, key: Tensor, mask: Tensor | None, params: Any, causal: bool
    ) -> TokenLayout:
        length = len(query) * get_pg_size(self.group)
        layout = token_layout(length, self.group, get_cu_seqlens(params))
        needs = {
            "no attention mask. Pass None: causal attention and documents need none": mask is None,
            "as many keys as queries, so no KV cache and no cross-attention": len(key)
            == len(query),
            "causal attention for a sliding window": causal or self.window is None,
        }
        if params is not None:
            keys = token_layout(length, self.group, get_cu_seqlens(params, "kv"))
            # Padding follows its document, so only causal attention hides it.
            is_hidden = causal or layout == token_layout(length, self.group, params.cu_seqlens_q)
            is_pack = params.qkv_format == "thd" and params.cu_seqlens_q is not None
            needs |= {
                'qkv_format="thd", cu_seqlens_q, and a batch of 1': is_pack and query.shape[1] == 1,
                "the same documents for queries and keys": keys == layout,
                "causal attention if documents are padded": is_hidden,
                "one context-parallel size, so no local_cp_size": params.local_cp_size is None,
                "no mRoPE in a split packed sequence": self.group is None
                or not self.config.mrope_section,
            }
        for need, holds in needs.items():
            if not holds:
                raise AdapterError(f"Packed sequences, sinks and context parallelism need {need}.")
        return layout
