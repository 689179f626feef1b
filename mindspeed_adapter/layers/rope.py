"""Megatron's rotary angles, applied with the fused operator."""

from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, rope_utils
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.ops.rope import rope

# Every layer rotates by the same angles, so the last cosines and sines serve the whole step.
_last: tuple[Any, tuple, Tensor, Tensor] | None = None


def has_other_formula() -> bool:
    """Whether a framework has put its rotation in Megatron's place, such as to scale it."""
    return rope_utils._apply_rotary_pos_emb_bshd.__module__ != rope_utils.__name__


def rotate(
    x: Tensor, freqs: Tensor, mscale: float, interleaved: bool, from_halves: bool = False
) -> Tensor:
    """x: [S, B, N, D]. angles: [S, 1 or B, 1, R]. `mscale` multiplies the rotated channels.

    `from_halves`: the pairs are interleaved, but the angles are laid out as two equal halves.
    """
    global _last
    # Recomputation passes another tensor on the same bytes, so the storage is what identifies it.
    storage = freqs.untyped_storage()
    version = None if freqs.is_inference() else freqs._version
    key = (freqs.storage_offset(), freqs.shape, freqs.stride(), version)
    settings = (*key, x.dtype, from_halves, torch.is_inference_mode_enabled())
    last = _last
    if last is None or last[0] is not storage or last[1] != settings:
        if from_halves:
            freqs = torch.stack(freqs.chunk(2, -1), -1).flatten(-2)
        last = _last = (storage, settings, freqs.cos().to(x.dtype), freqs.sin().to(x.dtype))
    out = rope(x, last[2], last[3], interleaved)
    if mscale == 1:
        return out
    # Not folded into the tables, since the NPU kernel takes those only within [-1, 1].
    width = freqs.shape[-1]
    if width == out.shape[-1]:
        return out * mscale
    return torch.cat((out[..., :width] * mscale, out[..., width:]), dim=-1)


def apply_llama3_scaling(model: Any, default_factor: float) -> None:
    """Scale a new model's frequencies, with Megatron's formula and the config's settings."""
    config, embedding = model.config, getattr(model, "rotary_pos_emb", None)
    if embedding is None or type(embedding) is not RotaryEmbedding:
        raise AdapterError('Llama 3 RoPE scaling needs position_embedding_type="rope".')
    embedding.inv_freq = embedding._apply_scaling(
        embedding.inv_freq,
        factor=config.rope_factor or default_factor,
        low_freq_factor=config.low_freq_factor or 1,
        high_freq_factor=config.high_freq_factor or 4,
        original_max_position_embeddings=config.rope_original_length or 8192,
    )
    model.rotary_scaling = True
