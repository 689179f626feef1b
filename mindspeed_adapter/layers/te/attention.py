"""Attention and norms under Transformer Engine's names, and what Megatron's MLA needs on them."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.attention import CoreAttention, FlashAttention, is_flash
from mindspeed_adapter.layers.norm import Norm
from mindspeed_adapter.layers.token_layout import asks_for_slices


class TENorm(Norm):
    def __init__(
        self, config: Any, hidden_size: int, eps: float = 1e-5, has_residual: bool = False
    ) -> None:
        """`has_residual` counts only under `fused_residual_rmsnorm`, which is refused."""
        super().__init__(config, hidden_size, eps)


class TEDotProductAttention(FlashAttention):
    """As in Transformer Engine, only the `padding` and `arbitrary` mask types read a mask.

    Callers rely on that: with `causal` they pass masks of any shape, and of either meaning.
    """

    def __new__(cls, config: Any = None, *args: Any, **options: Any) -> Any:
        if config is None or is_flash(config) or cls is not TEDotProductAttention:
            return super().__new__(cls)
        plain = CoreAttention(config, *args, **options)
        plain.register_forward_pre_hook(_drop_unread_mask, with_kwargs=True)
        return plain

    def __init__(self, config: Any, *args: Any, **options: Any) -> None:
        if asks_for_slices(config):
            raise AdapterError(
                "The callers of Transformer Engine's attention split a batch in the zigzag. Remove "
                "attention_mask_type `general` and context_parallel_algo `mamba_cp_algo`."
            )
        super().__init__(config, *args, **options)
        self.register_forward_pre_hook(_drop_unread_mask, with_kwargs=True)


def _drop_unread_mask(module: Any, args: tuple, options: dict) -> tuple[tuple, dict]:
    names = ("query", "key", "value", "attention_mask", "attn_mask_type")
    given = dict(zip(names, args, strict=False)) | options
    kind = (given.get("attn_mask_type") or module.attn_mask_type).name
    if kind.startswith(("padding", "arbitrary")) and given.get("packed_seq_params") is None:
        return args, options
    if len(args) > 3:
        return (*args[:3], None, *args[4:]), options
    return args, options | {"attention_mask": None}


def with_shared_rotary_key(project: Callable[[], Any], mla: Any) -> Any:
    """`project` makes the queries, keys and values of Megatron's MLA.

    Every rank's heads read the rotary key. Only sequence parallelism sums its gradient over them.
    """
    config = mla.config
    if config.sequence_parallel or mla.tp_group.size() == 1:
        return project()

    def share(module: Any, inputs: Any, result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        widths = (config.kv_lora_rank, config.qk_pos_emb_head_dim)
        if result[0].shape[-1] != sum(widths):
            raise AdapterError("MLA with a split linear_kv_down_proj needs sequence parallelism.")
        latent, key = result[0].split(widths, -1)
        key = copy_to_tensor_model_parallel_region(key, mla.tp_group)
        return torch.cat((latent, key), -1), result[1]

    with mla.linear_kv_down_proj.register_forward_hook(share):
        return project()
