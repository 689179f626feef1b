"""Megatron's rotary angles, applied with the fused operator."""

from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding, rope_utils
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.ops.rope import rope
from mindspeed_adapter.platforms.devices import default_device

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


def _plain_embedding(model: Any, user: str) -> Any:
    if type(embedding := getattr(model, "rotary_pos_emb", None)) is not RotaryEmbedding:
        raise AdapterError(f'{user} needs position_embedding_type="rope".')
    return embedding


def apply_llama3_scaling(model: Any, default_factor: float) -> None:
    """Scale a new model's frequencies, with Megatron's formula and the config's settings."""
    config, embedding = model.config, _plain_embedding(model, "Llama 3 RoPE scaling")
    embedding.inv_freq = embedding._apply_scaling(
        embedding.inv_freq,
        factor=config.rope_factor or default_factor,
        low_freq_factor=config.low_freq_factor or 1,
        high_freq_factor=config.high_freq_factor or 4,
        original_max_position_embeddings=config.rope_original_length or 8192,
    )
    model.rotary_scaling = True


def apply_longrope(model: Any) -> None:
    """The run's length chooses the factors, not a batch's, so that padding changes nothing."""
    config, embedding = model.config, _plain_embedding(model, "LongRoPE")
    length = script_flag("seq_length") or model.max_sequence_length
    kind = "long" if length > config.rope_original_length else "short"
    factors, pairs = getattr(config, f"{kind}_factor"), len(embedding.inv_freq)
    if len(factors) != pairs:
        raise AdapterError(
            f"--{kind}-factor has {len(factors)} numbers. Give one for each of a head's {pairs} "
            "rotated pairs of channels."
        )
    embedding.inv_freq = embedding.inv_freq / embedding.inv_freq.new_tensor(factors)
    for attention in (x for x in model.modules() if isinstance(x, SelfAttention)):
        attention._yarn_concentration_factor = getattr(config, f"{kind}_mscale")


def rebase_windows(model: Any) -> None:
    """Give the layers that have a window other angles, at the positions of the model's own."""
    config, embedding = model.config, _plain_embedding(model, "--window-rotary-base")
    pairs = len(embedding.inv_freq)
    step = embedding.inv_freq[0].to(default_device()) / (
        embedding.seq_len_interpolation_factor or 1
    )
    own = 1.0 / config.window_rotary_base ** (torch.arange(pairs, device=default_device()) / pairs)
    own = torch.stack((own, own), int(embedding.rotary_interleaved)).flatten()

    @torch.inference_mode(False)
    def rebase(attention: Any, args: tuple, given: dict) -> tuple:
        # The first channel tells each row's position, however the sequence is split or packed.
        if "in_window" not in vars(freqs := given["rotary_pos_emb"]):
            freqs.in_window = (freqs[..., :1] / step).round() * own
        return args, given | {"rotary_pos_emb": freqs.in_window}

    for attention in (x for x in model.modules() if isinstance(x, SelfAttention)):
        windows = (config.window_size, config.window_attn_skip_freq, attention.layer_number)
        if is_layer_window_attention(*windows):
            attention.register_forward_pre_hook(rebase, with_kwargs=True)
