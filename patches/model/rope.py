"""Fused rotary embedding, and its scalings other than YaRN."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.models.config import LONGROPE

feature = Feature("rope")

feature.switch("--use-fused-rotary-pos-emb", "Fused rotary embedding.", config="model")
feature.flag("--no-rope-fusion", "`--no-use-fused-rotary-pos-emb`.", status="alias")
feature.flag(
    "--rope-scaling-type",
    "`llama3` scales RoPE's frequencies as Llama 3.1 does, like `--use-rope-scaling`. "
    "`yarn` is YaRN, with MLA or without. `longrope` is Phi-3's. `plm` is no scaling.",
    config="model",
    choices=["llama3", "yarn", "longrope", "plm"],
)
feature.flag(
    "--rope-scaling-factor",
    "How far Llama 3 scaling or YaRN stretches the low frequencies. Upstream parses it for Llama 3 "
    "but always uses 8.",
    config="model",
    dest="rope_factor",
    type=float,
)
feature.flag(
    "--low-freq-factor",
    "Llama 3 scaling stretches wavelengths above the original length over this (default 1).",
    config="model",
    type=float,
)
feature.flag(
    "--high-freq-factor",
    "Llama 3 scaling keeps wavelengths below the original length over this (default 4).",
    config="model",
    type=float,
)
feature.flag(
    "--original-max-position-embeddings",
    "The context length before Llama 3 scaling (default 8192) or LongRoPE.",
    config="model",
    dest="rope_original_length",  # MLA's config has a field of the flag's own name.
    type=float,
)
SCALING = feature.flags[-4:]
feature.shadows["--rope-scaling-factor"] = "It keeps upstream's meaning, and serves YaRN too."


def _numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


for _kind, _when in {"long": "exceeds", "short": "is within"}.items():
    _when = f"if `--seq-length` {_when} the original length"
    _note = f"LongRoPE divides the frequencies by these, {_when}. Commas separate them."
    feature.flag(f"--{_kind}-factor", _note, config="model", type=_numbers)
    _note = f"It multiplies the rotated channels, {_when}. The default is LongRoPE's formula."
    feature.flag(f"--{_kind}-mscale", _note, config="model", type=float)
feature.flag(
    "--longrope-freqs-type",
    "It chooses the order of two multiplications.",
    status="no-effect",
    choices=["mul", "outer"],
)
feature.flag(
    "--dynamic-factor",
    "Dynamic NTK scaling, for an export's config.json. It begins beyond "
    "`--max-position-embeddings`, which Megatron lets no sequence exceed.",
    type=float,
)
feature.flag(
    "--window-rotary-base",
    "Layers with a sliding window have unscaled RoPE of this base, as in Gemma 3.",
    config="model",
    type=float,
)


@feature.check
def check_scaling_is_used(args: Namespace) -> Iterator[str]:
    given = [flag.name for flag in SCALING if getattr(args, flag.dest) is not None]
    if given and args.rope_scaling_type is None:
        kinds = "llama3 or yarn" if given == ["--rope-scaling-factor"] else "llama3"
        yield f"{', '.join(given)} would have no effect. Add --rope-scaling-type {kinds}."
    is_rope = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings
    if (args.rope_scaling_type in ("llama3", "longrope") or args.dynamic_factor) and not is_rope:
        yield "RoPE scaling needs --position-embedding-type rope. Add it."
    if args.dynamic_factor is not None and not args.dynamic_factor > 1:
        yield f"--dynamic-factor is {args.dynamic_factor}. It must be at least 1."
    unread = [flag.name for flag in SCALING[:3] if flag.is_set(args)]
    unread += ["--use-rope-scaling"] * args.use_rope_scaling
    if unread and args.rope_scaling_type == "longrope":
        yield f"LongRoPE does not read {', '.join(unread)}. Remove them."
    is_plain = is_rope and not (args.multi_latent_attention or args.is_hybrid_model)
    if args.window_rotary_base is not None and not (is_plain and args.window_size):
        yield "--window-rotary-base needs --window-size, and a GPT with RoPE and without MLA."


@feature.check_config
def check_scaling(config: Any) -> Iterator[str]:
    if config.rope_scaling_type == "yarn":  # The launchers turn the flag into these.
        yield "In a config, YaRN is set by Megatron's own fields. Remove rope_scaling_type."
    elif config.rope_scaling_type not in (None, "llama3", "longrope"):
        kind = config.rope_scaling_type
        yield f"The RoPE scaling type {kind!r} is unknown. Use llama3 or longrope."
    if config.rope_scaling_type == "longrope":
        yield from _check_longrope(config)
    elif given := [flag_of(name) for name in LONGROPE if getattr(config, name) is not None]:
        yield f"{', '.join(given)} would have no effect. Add --rope-scaling-type longrope."
    if config.window_rotary_base is not None and not config.window_rotary_base > 0:
        yield f"--window-rotary-base is {config.window_rotary_base}. It must be above 0."
    for flag in SCALING:
        if (value := getattr(config, flag.dest)) is not None and not value > 0:
            yield f"{flag.name} is {value}. It must be above 0."
    if (config.high_freq_factor or 4) <= (config.low_freq_factor or 1):
        yield "--high-freq-factor must be above --low-freq-factor."


def _check_longrope(config: Any) -> Iterator[str]:
    values = [getattr(config, name) for name in (*LONGROPE, "rope_original_length")]
    if None in values:
        yield (
            "LongRoPE needs --original-max-position-embeddings, --long-factor and --short-factor, "
            "and both or neither of --long-mscale and --short-mscale."
        )
    elif not all(x > 0 for x in (*values[0], *values[1], *values[2:])):
        yield "LongRoPE's factors and mscales must be above 0."
    if config.window_rotary_base:
        yield "LongRoPE scales every layer. Remove --window-rotary-base."


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
    "It passes on none of Llama 3 scaling's four settings, and has no LongRoPE or second base.",
    retire="They are fields of Megatron's config.",
)
def scale_frequencies(
    original: Callable, self: Any, config: Any, rope_scaling: bool, rope_scaling_factor: float
) -> None:
    from mindspeed_adapter.layers import rope

    original(rope_scaling=False)
    if rope_scaling or config.rope_scaling_type == "llama3":
        rope.apply_llama3_scaling(self, rope_scaling_factor)
    if config.rope_scaling_type == "longrope":
        rope.apply_longrope(self)
    if config.window_rotary_base:
        rope.rebase_windows(self)


@feature.wrap(
    "megatron.core.models.common.embeddings.rope_utils:apply_rotary_pos_emb",
    "Megatron's fused RoPE is Transformer Engine's.",
    retire="The spec provider chooses the rotary kernel.",
)
def fused_rope(
    original: Callable,
    t: Any,
    freqs: Any,
    config: Any,
    cu_seqlens: Any,
    mscale: float,
    cp_group: Any,
    mla_rotary_interleaved: bool | None,
    inverse: bool = False,
    max_seqlen: int | None = None,
) -> Any:
    """`cp_group` and `max_seqlen` serve only a packed sequence."""
    from mindspeed_adapter.layers.rope import has_other_formula, rotate

    # `apply_rope_fusion` stays on only where Transformer Engine is there to do it.
    is_ours = config.use_fused_rotary_pos_emb and not (
        config.apply_rope_fusion or has_other_formula()
    )
    is_plain = cu_seqlens is None and mla_rotary_interleaved is False and not inverse
    if is_ours and is_plain and t.dim() == 4 and not freqs.requires_grad:
        return rotate(t, freqs, mscale, config.rotary_interleaved)
    return original()
