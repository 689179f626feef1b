"""MindSpeed-LLM's layout of multi-latent attention, as Megatron's."""

from typing import Any

import torch
from torch import Tensor

FUSED = "self_attention.linear_qkv.weight"
OLDER_NAMES = {
    "linear_qb": "linear_q_up_proj",
    "linear_kvb": "linear_kv_up_proj",
    "k_layernorm": "kv_layernorm",
}
# `--mla-mm-split` stores each head's two kinds of rows in two matrices.
SPLIT = {
    "linear_q_up_proj": ("linear_qk_nope", "linear_qk_rope"),
    "linear_kv_up_proj": ("linear_kv_nope", "linear_v"),
}


def has_fused_latents(keys: Any, config: Any) -> bool:
    is_latent = getattr(config, "multi_latent_attention", False)
    return bool(is_latent) and any(key.endswith(FUSED) for key in keys)


def unfused(stored: dict[str, Any], config: Any, rank: int, size: int) -> dict[str, Any]:
    """The tensors of tensor-parallel `rank` of `size`. What does not fit is left as it is."""
    if not has_fused_latents(stored, config):
        return stored
    result, heads = dict(stored), config.num_attention_heads // size
    for key in [key for key in stored if key.endswith(FUSED)]:
        name = key.removesuffix("linear_qkv.weight") + "{}.weight"
        for older, newer in OLDER_NAMES.items():
            if name.format(older) in result and name.format(newer) not in result:
                result[name.format(newer)] = result.pop(name.format(older))
        for whole, halves in SPLIT.items():
            keys = [name.format(half) for half in halves]
            if all(each in result and len(result[each]) % heads == 0 for each in keys):
                by_head = [result.pop(each).unflatten(0, (heads, -1)) for each in keys]
                result[name.format(whole)] = torch.cat(by_head, 1).flatten(0, 1)
        if parts := _down_projections(stored[key], config, rank, size):
            del result[key]
            result |= {name.format(part): x for part, x in parts.items()}
    return result


def _down_projections(fused: Tensor, config: Any, rank: int, size: int) -> dict[str, Tensor]:
    """Every rank has all its rows: the queries or their latent, the KV latent, the rotary key."""
    rotary = config.qk_pos_emb_head_dim
    queries = config.q_lora_rank or config.num_attention_heads * (config.qk_head_dim + rotary)
    if len(fused) != queries + config.kv_lora_rank + rotary:
        return {}
    q, kv = fused[:queries], fused[queries:]
    own = (
        {"linear_q_down_proj": q} if config.q_lora_rank else {"linear_q_proj": q.chunk(size)[rank]}
    )
    return own | {"linear_kv_down_proj": kv}
