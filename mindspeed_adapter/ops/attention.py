"""Flash attention: no path keeps, or builds, a tensor of all the scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.attention_blocks import Blockwise, Plan, draw_seed
from mindspeed_adapter.ops.attention_npu import npu_attention
from mindspeed_adapter.ops.attention_tiles import Options


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    pad_value: bool = True,
    softcap: float | None = None,
) -> Tensor:
    """dropout(softmax(scale * Q Kᵀ)) V. A query that sees no key gives zeros.

    query: [Sq, B, N, D]. key: [Sk, B, G, D]. value: [Sk, B, G, Dv]. G divides N.
    causal: the last query is aligned with the last key.
    window: with `causal`, how many earlier keys a query sees besides its own.
    mask: bool, True = hidden, on top of `causal`. [B or 1, 1, 1, Sk] hides padded keys;
        [B or 1, N or 1, Sq, Sk] is arbitrary.
    pad_value: zero-pad narrower values to D for torch's flash kernel. An NPU's needs no padding.
    softcap: c makes each score s into c * tanh(s / c), before the mask.
    Returns [Sq, B, N, Dv].
    """
    queries, batch, heads, width = query.shape
    keys = key.shape[0]
    if window is not None and not causal:
        raise ValueError("a sliding window needs causal attention")
    if mask is not None and not _fits(mask, batch, heads, queries, keys):
        raise ValueError(
            f"the attention mask is {mask.dtype} {list(mask.shape)}. Pass bool, True = hidden, "
            f"of shape [{batch}, 1, 1, {keys}] or [{batch}, 1, {queries}, {keys}], or None"
        )
    if window is not None and window >= keys - 1:
        window = None
    # A slice of the fused QKV projection would keep all of that alive until backward.
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()

    options = Options(scale, dropout, pad_value, softcap)
    out = npu_attention(query, key, value, causal, window, mask, options)
    if out is not None:
        return out
    is_plain = mask is None and window is None and not dropout and (queries == keys or not causal)
    missing = width - value.shape[-1]
    if is_plain and not softcap and _torch_has_flash(query):
        if not missing:
            return _torch_flash(query, key, value, scale, causal)
        if missing > 0 and pad_value:
            out = _torch_flash(query, key, F.pad(value, (0, missing)), scale, causal)
            return out[..., :-missing]
    plan = Plan(scale, causal, window, mask, dropout, draw_seed(query.device, dropout), softcap)
    return Blockwise.apply(query, key, value, plan)


def _fits(mask: Tensor, batch: int, heads: int, queries: int, keys: int) -> bool:
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[3] != keys:
        return False
    return all(n in (1, full) for n, full in zip(mask.shape, (batch, heads, queries), strict=False))


def _torch_has_flash(query: Tensor) -> bool:
    """Elsewhere torch would fall back to the plain formula, and keep every score."""
    if query.device.type == "cuda":
        return query.element_size() == 2 and query.shape[-1] <= 256
    # The CPU kernel takes half precision too, but is several times slower at it than the blocks.
    return query.device.type == "cpu" and query.element_size() >= 4 and query.numel() > 0


def _torch_flash(query: Tensor, key: Tensor, value: Tensor, scale: float, causal: bool) -> Tensor:
    # Samples are folded into heads, so that the output is born in [S, B, N, D] order and the
    # kernel and the next layer keep the same storage.
    q, k, v = (x.flatten(1, 2).transpose(0, 1)[None] for x in (query, key, value))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1).unflatten(1, query.shape[1:3])
