"""Entries of config.json that several families share."""

from argparse import Namespace
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.table import Option

LLAMA3_SCALING = {
    "rope_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "rope_original_length": "original_max_position_embeddings",
}


def require(entry: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = ", ".join(map(repr, supported))
        raise AdapterError(f"{entry} {value!r} is not supported. The adapter has {choices}.")


def only(entry: str, *supported: Any) -> Option:
    """An entry that must mean the first of `supported`, or be absent."""

    def check(config: Any) -> dict[str, Any]:
        require(entry, getattr(config, entry, supported[0]), *supported)
        return {}

    return Option(check, lambda _: {} if supported[0] is None else {entry: supported[0]})


def whole(number: float) -> float:
    return int(number) if number == int(number) else number


def _rope_settings(config: Any, is_partial: bool = False) -> dict[str, Any]:
    rope = config.rope_parameters  # transformers has moved the older spelling here.
    kind = rope["rope_type"]
    require("The RoPE type", kind, "default", "llama3", "linear")
    share = rope.get("partial_rotary_factor", 1.0)
    if not is_partial:
        require("partial_rotary_factor", share, 1.0)
    return {
        "rotary_percent": share,
        "rotary_base": whole(rope["rope_theta"]),
        "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
        "rope_scaling_type": kind if kind == "llama3" else None,
    } | {dest: rope[entry] if kind == "llama3" else None for dest, entry in LLAMA3_SCALING.items()}


def _rope_config(settings: Namespace) -> dict[str, Any]:
    scaling: dict[str, Any] | None = None
    if settings.rope_scaling_type == "llama3":
        scaling = {entry: float(getattr(settings, dest)) for dest, entry in LLAMA3_SCALING.items()}
        length = {"original_max_position_embeddings": int(settings.rope_original_length)}
        scaling = {"rope_type": "llama3", **scaling, **length}
    elif factor := settings.rotary_seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(factor)}
    # The older spelling: transformers 4 would silently ignore `rope_parameters`.
    return {"rope_theta": float(settings.rotary_base), "rope_scaling": scaling}


def _window_settings(width: int | None, windowed: list[bool]) -> dict[str, Any]:
    if width is None or not any(windowed):
        return {"window_size": None, "window_attn_skip_freq": None}
    return {
        "window_size": (width - 1, 0),  # transformers counts the token itself.
        "window_attn_skip_freq": None if all(windowed) else [int(each) for each in windowed],
    }


def _window_config(settings: Namespace) -> dict[str, Any]:
    return {"sliding_window": settings.window_size and settings.window_size[0] + 1}


def _layer_windows_settings(config: Any) -> dict[str, Any]:
    for kind in config.layer_types:
        require("The layer type", kind, "full_attention", "sliding_attention")
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    return _window_settings(config.sliding_window, windowed)


def _layer_windows_config(settings: Namespace) -> dict[str, Any]:
    has_window = bool(settings.window_size)
    windowed = settings.window_attn_skip_freq or [has_window] * settings.num_layers
    return _window_config(settings) | {
        "use_sliding_window": has_window,
        "max_window_layers": [*windowed, True].index(True),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in windowed],
    }


def _head_settings(config: Any) -> dict[str, Any]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {"kv_channels": size}


ROPE = Option(_rope_settings, _rope_config)
PARTIAL_ROPE = Option(
    lambda config: _rope_settings(config, is_partial=True),
    lambda settings: _rope_config(settings) | {"partial_rotary_factor": settings.rotary_percent},
)
SILU = only("hidden_act", "silu", "swish")
HEAD_SIZE = Option(_head_settings, lambda settings: {"head_dim": settings.kv_channels})
TIED = Option(
    lambda config: {"untie_embeddings_and_output_weights": not config.tie_word_embeddings},
    lambda settings: {"tie_word_embeddings": not settings.untie_embeddings_and_output_weights},
)
NO_WINDOW = Option(lambda _: _window_settings(None, []), lambda _: {})
WINDOW = Option(lambda config: _window_settings(config.sliding_window, [True]), _window_config)
LAYER_WINDOWS = Option(_layer_windows_settings, _layer_windows_config)
