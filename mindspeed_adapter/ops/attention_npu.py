"""Attention on torch_npu's fused kernel."""

import functools
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.ops.attention_tiles import Options
from mindspeed_adapter.ops.dispatch import use_kernel
from mindspeed_adapter.platforms.devices import upload

# The kernel's `sparse_mode`.
FULL_MASK, CAUSAL_FROM_START, CAUSAL_FROM_END, BAND = 1, 2, 3, 4
ALLOW_HIDDEN_ROWS = 2  # Its `inner_precise`.
MAX_SEQUENCES = 1000


def kernel_limits(query: Tensor, key: Tensor, value: Tensor, options: Options) -> dict[str, bool]:
    """What the kernel needs under any mask."""
    queries, _, heads, width = query.shape
    return {
        "one dtype": query.dtype == key.dtype == value.dtype,
        "at most 256 heads, at most 768 wide": heads <= 256 and width <= 768,
        "values no wider than keys": value.shape[-1] <= width,
        "1 to 1M keys and queries": len(key) > 0 and max(queries, len(key)) <= 10**6,
        "dropout below 1": options.dropout < 1,
        "scores with no soft cap": not options.softcap,
    }


def npu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    window: int | None,
    mask: Tensor | None,
    options: Options,
) -> Tensor | None:
    """See `attention`. Returns None where the kernel cannot be used."""
    (queries, batch, heads, _), keys = query.shape, len(key)
    is_padding = mask is not None and mask.shape[1:3] == (1, 1)
    limits = kernel_limits(query, key, value, options) | {
        "no more causal queries than keys": not causal or queries <= keys,
        "padding without a window or a cache, on at most 1000 samples": not is_padding
        or (window is None and batch <= MAX_SEQUENCES and (queries == keys or not causal)),
    }
    if not use_kernel("attention", query, limits):
        return None
    settings = {"head_num": heads, "scale": options.scale, "keep_prob": 1 - options.dropout}
    kernel = functools.partial(torch.ops.npu.npu_fusion_attention, **settings)
    if mask is not None and is_padding:
        return _without_padding(kernel, query, key, value, causal, mask[:, 0, 0].expand(batch, -1))
    masking = _mask_options(query, keys, causal, window, mask)
    flat = (x.flatten(2) for x in (query, key, value))
    return kernel(*flat, input_layout="SBH", **masking)[0].unflatten(2, (heads, -1))


def _mask_options(
    query: Tensor, keys: int, causal: bool, window: int | None, mask: Tensor | None
) -> dict[str, Any]:
    queries, batch, heads, _ = query.shape
    if mask is not None:
        if causal:
            every = mask.new_ones(queries, keys)
            mask = mask | every.triu(keys - queries + 1)
            if window is not None:
                mask = mask | every.tril(keys - queries - window - 1)
        shared = mask.shape[:2] == (1, 1)
        mask = mask.expand(1 if shared else batch, min(mask.shape[1], heads), queries, keys)
        mask = mask.contiguous()
        return {"atten_mask": mask, "sparse_mode": FULL_MASK, "inner_precise": ALLOW_HIDDEN_ROWS}
    if not causal:
        return {}
    # Without a mask the kernel ignores `sparse_mode`, and attends to the future.
    options = {"atten_mask": compressed_mask(query.device), "sparse_mode": CAUSAL_FROM_END}
    if window is not None:
        options |= {"sparse_mode": BAND, "pre_tockens": window, "next_tockens": 0}
    return options


def _without_padding(
    kernel: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, padded: Tensor
) -> Tensor | None:
    """Drop the padded keys and use the variable-length layout, which needs no S x S mask.

    padded: [B, Sk]. The kernel takes lengths as Python lists, so this waits for the device once.
    """
    queries, batch = query.shape[:2]
    real = ~padded.cpu()
    lengths = real.sum(1).tolist()
    limits = {
        "a real key in every sample": min(lengths) > 0,
        "causal padding on the right": not causal or not (real[:, 1:] & ~real[:, :-1]).any(),
    }
    if not use_kernel("attention", query, limits):
        return None
    samples, positions = real.nonzero(as_tuple=True)
    rows = upload(positions * batch + samples, key.device)
    options: dict[str, Any] = {}
    if causal:
        options = {"atten_mask": compressed_mask(query.device), "sparse_mode": CAUSAL_FROM_START}
    out = kernel(
        query.transpose(0, 1).flatten(0, 1),
        key.flatten(0, 1).index_select(0, rows),
        value.flatten(0, 1).index_select(0, rows),
        input_layout="TND",
        actual_seq_qlen=list(accumulate([queries] * batch)),
        actual_seq_kvlen=list(accumulate(lengths)),
        **options,
    )[0]
    return out.unflatten(0, (batch, queries)).transpose(0, 1)


@functools.cache
def compressed_mask(device: torch.device) -> Tensor:
    """The one causal mask that the kernel takes at any sequence length."""
    with torch.inference_mode(False):  # It outlives the call, and training may use it next.
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu_(1)
