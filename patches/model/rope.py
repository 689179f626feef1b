"""Fused rotary embedding, and Llama 3's scaling of it."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature

feature = Feature("rope")

feature.switch("--use-fused-rotary-pos-emb", "Fused rotary embedding.", config="model")
feature.flag("--no-rope-fusion", "`--no-use-fused-rotary-pos-emb`.", status="alias")
feature.flag(
    "--rope-scaling-type",
    "`llama3` scales RoPE's frequencies as Llama 3.1 does, like `--use-rope-scaling`. "
    "`yarn` is YaRN, with MLA or without.",
    config="model",
    choices=["llama3", "yarn"],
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
    "The context length before Llama 3 scaling (default 8192).",
    config="model",
    dest="rope_original_length",  # MLA's config has a field of the flag's own name.
    type=float,
)
SCALING = feature.flags[-4:]
feature.shadows["--rope-scaling-factor"] = "It keeps upstream's meaning, and serves YaRN too."


@feature.check
def check_scaling_is_used(args: Namespace) -> Iterator[str]:
    given = [flag.name for flag in SCALING if getattr(args, flag.dest) is not None]
    if given and args.rope_scaling_type is None:
        kinds = "llama3 or yarn" if given == ["--rope-scaling-factor"] else "llama3"
        yield f"{', '.join(given)} would have no effect. Add --rope-scaling-type {kinds}."
    is_rope = args.position_embedding_type == "rope" or args.use_rotary_position_embeddings
    if args.rope_scaling_type == "llama3" and not is_rope:
        yield "RoPE scaling needs --position-embedding-type rope. Add it."


@feature.check_config
def check_scaling(config: Any) -> Iterator[str]:
    if config.rope_scaling_type == "yarn":  # The launchers turn the flag into these.
        yield "In a config, YaRN is set by Megatron's own fields. Remove rope_scaling_type."
    elif config.rope_scaling_type not in (None, "llama3"):
        yield f"The RoPE scaling type {config.rope_scaling_type!r} is unknown. Use llama3."
    for flag in SCALING:
        if (value := getattr(config, flag.dest)) is not None and not value > 0:
            yield f"{flag.name} is {value}. It must be above 0."
    if (config.high_freq_factor or 4) <= (config.low_freq_factor or 1):
        yield "--high-freq-factor must be above --low-freq-factor."


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
    "Llama 3 scaling has four settings, and Megatron passes none of them on.",
    retire="They are fields of Megatron's config.",
)
def scale_frequencies(
    original: Callable, self: Any, config: Any, rope_scaling: bool, rope_scaling_factor: float
) -> None:
    from mindspeed_adapter.layers.rope import apply_llama3_scaling

    original(rope_scaling=False)
    if rope_scaling or config.rope_scaling_type == "llama3":
        apply_llama3_scaling(self, rope_scaling_factor)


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
