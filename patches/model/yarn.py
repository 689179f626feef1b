"""YaRN: MindSpeed's flags and upstream's, with MLA and without."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.models import spellings
from mindspeed_adapter.models.config import OPTIONS

feature = Feature("yarn")

SYNONYMS = {
    option.spellings[1]: option
    for option in OPTIONS.values()
    if option.name.startswith(("mscale", "yarn_beta", "yarn_original"))
}

for _name, _option in SYNONYMS.items():
    _note = f"`{_option.spellings[0]}`" + (
        ", which here reaches MLA too." if _option.fields else "."
    )
    _parsing = {"type": int if "original" in _name else float, "default": _option.default}
    feature.flag(_name, _note, status="alias", dest=_option.name, **_parsing)


@feature.translate
def translate_rope(args: Namespace) -> None:
    args.use_fused_rotary_pos_emb = args.use_fused_rotary_pos_emb and args.apply_rope_fusion
    given = args.rope_factor or args.rotary_scaling_factor
    was_yarn = args.rope_scaling_type == "yarn"
    spellings.translate_rope(args)
    args.rope_scaling_factor = args.rope_factor or getattr(args, "rope_scaling_factor", 8.0)
    if was_yarn and not args.rope_scaling_type and given not in (1, args.rotary_scaling_factor):
        log_rank_0(
            f"YaRN's factor is {args.rotary_scaling_factor:g}, not {given:g}. As in MindSpeed, it "
            "is --max-position-embeddings over --rope-scaling-original-max-position-embeddings. To "
            "choose it, use --position-embedding-type yarn --rotary-scaling-factor instead."
        )
    for option in SYNONYMS.values() if args.multi_latent_attention else ():
        if option.fields and (value := getattr(args, option.name)) is not None:
            setattr(args, option.fields, value)


@feature.check
def check_yarn(args: Namespace) -> Iterator[str]:
    if args.rope_scaling_type == "yarn":  # It was left as it is.
        yield str(spellings.yarn_conflict(args))
        return
    given = {n: x for n, each in SYNONYMS.items() if (x := vars(args)[each.name]) != each.default}
    if args.multi_latent_attention:
        is_yarn = args.rope_type != "rope"
    else:
        is_yarn = args.position_embedding_type == "yarn" and not args.use_rotary_position_embeddings
    if not is_yarn:
        if args.multi_latent_attention and args.rotary_seq_len_interpolation_factor:
            yield "MLA does not read --rotary-seq-len-interpolation-factor. Remove the flag."
        # MLA's softmax scale follows the multipliers, even on plain RoPE.
        if idle := [n for n in given if SYNONYMS[n].fields or not args.multi_latent_attention]:
            yield f"{', '.join(idle)} would have no effect. Add --rope-scaling-type yarn."
        return

    for name, value in given.items():
        is_multiplier = "mscale" in name
        if not math.isfinite(value) or value < 0 or (value == 0 and not is_multiplier):
            yield f"{name} is {value}. It must be {'0 or more' if is_multiplier else 'above 0'}."
    if not 1 <= args.rotary_scaling_factor < math.inf:
        yield (
            f"YaRN's factor is {args.rotary_scaling_factor:g}, and must be at least 1. Raise "
            "--rope-scaling-factor or, without MLA, --max-position-embeddings."
        )
    if (args.yarn_beta_fast or 32) < (args.yarn_beta_slow or 1):
        yield "--beta-fast must be at least --beta-slow."
    unread = {
        "--rotary-interleaved": args.rotary_interleaved,
        "--rotary-seq-len-interpolation-factor": args.rotary_seq_len_interpolation_factor,
        "--no-yarn-correction-range-round-to-int": args.multi_latent_attention
        and args.yarn_correction_range_round_to_int is False,
    }
    for name in filter(unread.get, unread):
        yield f"Megatron's YaRN cannot follow {name} in this model. Remove the flag."


@feature.wrap(
    "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding:YarnRotaryEmbedding.__init__",
    "It takes `rotary_percent`, and rotates whole heads all the same.",
    retire="Megatron's YaRN follows it.",
)
def rotate_a_part(original: Callable, kv_channels: int, rotary_percent: float) -> None:
    original(kv_channels=int(kv_channels * min(rotary_percent, 1)), rotary_percent=1.0)


@feature.wrap(
    "megatron.core.models.common.embeddings.yarn_rotary_pos_embedding:"
    "YarnRotaryEmbedding._set_cos_sin_cache",
    "At construction it splits a table of the original length, which CP need not divide.",
    retire="Megatron fills that cache on first use.",
)
def leave_first_table_whole(original: Callable, self: Any) -> None:
    original() if hasattr(self, "cos_cached") else original(packed_seq=True)
