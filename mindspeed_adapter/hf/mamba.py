"""The table of Mamba2."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import options
from mindspeed_adapter.hf.table import Family, Option, Weight, vocabulary

DEFAULTS = {
    "mamba_chunk_size": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_norm_epsilon": 1e-5,
    "mamba_num_heads": None,
}
REQUIRED = (
    "num_layers",
    "hidden_size",
    "layernorm_epsilon",
    "mamba_head_dim",
    "mamba_num_groups",
    "mamba_state_dim",
    "untie_embeddings_and_output_weights",
)


def is_mamba(arguments: dict[str, Any]) -> bool:
    marks = ("is_hybrid_model", "hybrid_layer_pattern", "hybrid_override_pattern")
    return any(map(arguments.get, marks)) or "mamba_spec" in str(arguments.get("spec"))


def describe_mamba(s: Namespace) -> None:
    """Complete a run's settings, which must be those of a model with only Mamba layers."""
    get = vars(s).get
    pattern = get("hybrid_layer_pattern") or get("hybrid_override_pattern") or "M"
    if set(pattern) - set("M|") or get("hybrid_attention_ratio") or get("hybrid_mlp_ratio"):
        raise AdapterError("transformers' Mamba2 has no place for attention or MLP layers.")
    for dest, default in DEFAULTS.items():
        setattr(s, dest, get(dest) or default)
    s.mamba_num_heads = s.mamba_num_heads or s.mamba_expand * s.hidden_size // s.mamba_head_dim
    s.mamba_expand = s.mamba_num_heads * s.mamba_head_dim // s.hidden_size


def weights(s: Namespace) -> Iterator[Weight]:
    embedding, *output = vocabulary(s, "backbone.embeddings.weight")
    yield embedding
    for layer in range(s.num_layers):
        for weight in _layer(s):
            yield weight.within(f"decoder.layers.{layer}", f"backbone.layers.{layer}")
    yield Weight("decoder.final_norm.weight", {"backbone.norm_f.weight": (s.hidden_size,)})
    yield from output


def _layer(s: Namespace) -> Iterator[Weight]:
    hidden, heads = s.hidden_size, s.mamba_num_heads
    inner, state = heads * s.mamba_head_dim, s.mamba_num_groups * s.mamba_state_dim

    def joined(name: str, rows: dict[str, int], *rest: int) -> Weight:
        shape = (sum(rows.values()), *rest)
        return Weight(name, {name: shape}, 0, blocks=tuple(rows.values()), sections=tuple(rows))

    convolved = {"x": inner, "B": state, "C": state}
    yield Weight("mixer.in_proj.layer_norm_weight", {"norm.weight": (hidden,)})
    yield joined("mixer.in_proj.weight", {"z": inner, **convolved, "dt": heads}, hidden)
    yield joined("mixer.conv1d.weight", convolved, 1, s.mamba_d_conv)
    yield joined("mixer.conv1d.bias", convolved)
    for name, size in {"dt_bias": heads, "A_log": heads, "D": heads, "norm.weight": inner}.items():
        yield Weight(f"mixer.{name}", {f"mixer.{name}": (size,)}, cut=0)
    yield Weight("mixer.out_proj.weight", {"mixer.out_proj.weight": (hidden, inner)}, cut=1)


def _epsilon_settings(config: Any) -> dict[str, Any]:
    options.require("time_step_limit", tuple(config.time_step_limit), (0, math.inf))
    return {"mamba_norm_epsilon": config.layer_norm_epsilon}


MAMBA2 = Family(
    "mamba2",
    "Mamba2ForCausalLM",
    aliases=(),
    copied={
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "vocab_size": "vocab_size",
        "layernorm_epsilon": "layer_norm_epsilon",
        "mamba_chunk_size": "chunk_size",
        "mamba_d_conv": "conv_kernel",
        "mamba_expand": "expand",
        "mamba_head_dim": "head_dim",
        "mamba_num_groups": "n_groups",
        "mamba_num_heads": "num_heads",
        "mamba_state_dim": "state_size",
    },
    fixed={
        "is_hybrid_model": True,
        "normalization": "RMSNorm",
        "position_embedding_type": "none",
        **dict.fromkeys(("mtp_num_layers", "num_experts")),
        **dict.fromkeys(
            ("layernorm_zero_centered_gamma", "multi_latent_attention", "use_mup"), False
        ),
    },
    options=(
        options.TIED,
        options.SILU,
        options.only("use_bias", False),
        options.only("use_conv_bias", True),
        Option(_epsilon_settings, lambda _: {}),
    ),
    weights=weights,
)
