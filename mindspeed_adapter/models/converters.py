"""Entries of config.json that several families share."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.models.describe import YARN_DEFAULTS
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.spellings import longrope_mscale

LLAMA3_SCALING = {
    "rope_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "rope_original_length": "original_max_position_embeddings",
}
YARN = {
    "rotary_scaling_factor": "factor",
    "yarn_original_max_position_embeddings": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def require(entry: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = ", ".join(map(repr, supported))
        raise AdapterError(f"{entry} {value!r} is not supported. The adapter has {choices}.")


def only(entry: str, *supported: Any) -> Converter:
    """An entry that must mean the first of `supported`, or be absent."""

    def check(config: Any) -> dict[str, Any]:
        require(entry, getattr(config, entry, supported[0]), *supported)
        return {}

    return Converter(check, lambda _: {} if supported[0] is None else {entry: supported[0]})


def nullable(mapping: dict[str, str]) -> Converter:
    """As a family's `config_mapping`, for entries that may be null."""
    return Converter(
        lambda config: {name: getattr(config, entry) for name, entry in mapping.items()},
        lambda args: {entry: getattr(args, name) for name, entry in mapping.items()},
    )


def biases(output: str) -> Converter:
    """`output` is the entry for attention's output.

    Megatron has one switch for that bias and the MLP's, which also turns on Q's, K's and V's.
    """

    def from_hf(config: Any) -> dict[str, Any]:
        has_bias = getattr(config, output)
        require(f"With {output} {has_bias}, mlp_bias", config.mlp_bias, has_bias)
        if has_bias:
            require("With mlp_bias, attention_bias", config.attention_bias, True)
        return {"add_bias_linear": has_bias, "add_qkv_bias": config.attention_bias}

    return Converter(
        from_hf, lambda args: dict.fromkeys((output, "mlp_bias"), args.add_bias_linear)
    )


def layer_types(config: Any, *kinds: str) -> list[int]:
    """Each layer's place among `kinds`."""
    for kind in config.layer_types:
        require("The layer type", kind, *kinds)
    return list(map(kinds.index, config.layer_types))


def dropouts(config: dict, args: Namespace, **defaults: float) -> Iterator[str]:
    """A notice of those that are on. Megatron has one for the embedding and the residual sums."""
    for entry, default in defaults.items():
        if (rate := config.get(entry, default)) and rate != args.hidden_dropout:
            yield f"{entry} {rate} is not applied. The nearest is --hidden-dropout."


def int_if_exact(number: float) -> float:
    return int(number) if number == int(number) else number


def _rope_from_hf(config: Any, is_partial: bool = False) -> dict[str, Any]:
    rope = config.rope_parameters  # transformers has moved the older spelling here.
    kind = rope["rope_type"]
    require("The RoPE type", kind, "default", "llama3", "linear", "yarn", "longrope", "dynamic")
    share = rope.get("partial_rotary_factor", 1.0)
    if not is_partial:
        require("partial_rotary_factor", share, 1.0)
    return (
        {
            "rotary_percent": share,
            "rotary_base": int_if_exact(rope["rope_theta"]),
            "rotary_seq_len_interpolation_factor": rope["factor"] if kind == "linear" else None,
            "rope_scaling_type": kind if kind in ("llama3", "longrope") else None,
            "dynamic_factor": rope["factor"] if kind == "dynamic" and rope["factor"] != 1 else None,
        }
        | {
            name: rope[entry] if kind == "llama3" else None
            for name, entry in LLAMA3_SCALING.items()
        }
        | (_yarn_from_hf(config) if kind == "yarn" else {})
        | (_longrope_from_hf(config) if kind == "longrope" else {})
    )


def _longrope_from_hf(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    length = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or config.max_position_embeddings / length
    mscale = rope.get("attention_factor") or longrope_mscale(factor, length)
    options = {"rope_original_length": length}
    for x in ("long", "short"):
        require(f"LongRoPE's {x}_mscale", rope.get(f"{x}_mscale", mscale), mscale)
        options |= {f"{x}_factor": rope[f"{x}_factor"], f"{x}_mscale": mscale}
    return options


def _longrope_to_hf(args: Namespace) -> dict[str, Any]:
    length = int(args.rope_original_length)
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": length}
    if args.long_mscale != longrope_mscale(args.max_position_embeddings / length, length):
        scaling["attention_factor"] = args.long_mscale
    return scaling | {"long_factor": args.long_factor, "short_factor": args.short_factor}


def yarn_options(rope: dict[str, Any], names: dict[str, str] = YARN) -> dict[str, Any]:
    return YARN_DEFAULTS | {name: rope[x] for name, x in names.items() if rope.get(x)}


def yarn_entries(args: Namespace, names: dict[str, str] = YARN) -> dict[str, Any]:
    length = {"original_max_position_embeddings": args.yarn_original_max_position_embeddings}
    return {entry: float(getattr(args, name)) for name, entry in names.items()} | length


def _yarn_from_hf(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    options = yarn_options(rope)
    length = options["yarn_original_max_position_embeddings"]
    factor = options.setdefault("rotary_scaling_factor", config.max_position_embeddings / length)
    if (multiplier := rope.get("attention_factor")) is not None:
        require("With an attention_factor, YaRN's factor is above 1:", factor > 1, True)
        options["mscale"] = round((multiplier - 1) / (0.1 * math.log(factor)), 10)
    elif rope.get("mscale") and rope.get("mscale_all_dim"):  # transformers reads both, or neither.
        options |= {name: rope[name] for name in ("mscale", "mscale_all_dim")}
    options["yarn_correction_range_round_to_int"] = rope.get("truncate", True)
    return options | {"position_embedding_type": "yarn"}


def _yarn_to_hf(args: Namespace) -> dict[str, Any]:
    scaling = yarn_entries(args)
    if args.mscale and args.mscale_all_dim:
        scaling |= {"mscale": args.mscale, "mscale_all_dim": args.mscale_all_dim}
    elif args.mscale != 1:
        scaling["attention_factor"] = 1 + 0.1 * args.mscale * math.log(args.rotary_scaling_factor)
    truncates = {} if args.yarn_correction_range_round_to_int else {"truncate": False}
    return {"rope_type": "yarn", **scaling, **truncates}


def _rope_to_hf(args: Namespace) -> dict[str, Any]:
    scaling: dict[str, Any] | None = None
    if args.rope_scaling_type == "llama3":
        scaling = {entry: float(getattr(args, name)) for name, entry in LLAMA3_SCALING.items()}
        length = {"original_max_position_embeddings": int(args.rope_original_length)}
        scaling = {"rope_type": "llama3", **scaling, **length}
    elif args.rope_scaling_type == "longrope":
        scaling = _longrope_to_hf(args)
    elif args.dynamic_factor:
        scaling = {"rope_type": "dynamic", "factor": float(args.dynamic_factor)}
    elif args.position_embedding_type == "yarn":
        scaling = _yarn_to_hf(args)
    elif factor := args.rotary_seq_len_interpolation_factor:
        scaling = {"rope_type": "linear", "factor": float(factor)}
    # The older spelling: transformers 4 would silently ignore `rope_parameters`.
    return {"rope_theta": float(args.rotary_base), "rope_scaling": scaling}


def _window_from_hf(width: int | None, slides: list[int]) -> dict[str, Any]:
    if width is None or not any(slides):
        return {}
    return {
        "window_size": (width - 1, 0),  # transformers counts the token itself.
        "window_attn_skip_freq": None if all(slides) else slides,
    }


def _window_to_hf(args: Namespace) -> dict[str, Any]:
    return {"sliding_window": args.window_size and args.window_size[0] + 1}


def _layer_windows_from_hf(config: Any) -> dict[str, Any]:
    slides = layer_types(config, "full_attention", "sliding_attention")
    return _window_from_hf(config.sliding_window, slides)


def windowed(args: Namespace) -> list:
    return args.window_attn_skip_freq or [bool(args.window_size)] * args.num_layers


def _layer_windows_to_hf(args: Namespace) -> dict[str, Any]:
    types = ["sliding_attention" if each else "full_attention" for each in windowed(args)]
    return _window_to_hf(args) | {"layer_types": types}


def _head_from_hf(config: Any) -> dict[str, Any]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {"kv_channels": size}


ROPE = Converter(_rope_from_hf, _rope_to_hf)
PARTIAL_ROPE = Converter(
    lambda config: _rope_from_hf(config, is_partial=True),
    lambda args: _rope_to_hf(args) | {"partial_rotary_factor": args.rotary_percent},
)
SILU = only("hidden_act", "silu", "swish")
HEAD_SIZE = Converter(_head_from_hf, lambda args: {"head_dim": args.kv_channels})
TIED = Converter(
    lambda config: {"untie_embeddings_and_output_weights": not config.tie_word_embeddings},
    lambda args: {"tie_word_embeddings": not args.untie_embeddings_and_output_weights},
)
WINDOW = Converter(lambda config: _window_from_hf(config.sliding_window, [1]), _window_to_hf)
LAYER_WINDOWS = Converter(_layer_windows_from_hf, _layer_windows_to_hf)
USUAL = (ROPE, HEAD_SIZE, TIED, SILU)
PARTIAL = (PARTIAL_ROPE, HEAD_SIZE, TIED, SILU)
