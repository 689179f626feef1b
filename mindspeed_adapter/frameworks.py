"""MindSpeed's options, as a framework hands them over: one table, beside its own settings."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from mindspeed_adapter import refused
from mindspeed_adapter.errors import raise_problems
from mindspeed_adapter.features import Flag, all_flags, features
from mindspeed_adapter.messages import dest_of, log_once

# Their flags describe a launch. A framework does that itself, and may have the same names.
LAUNCH_FEATURES = {"hf", "saved-model", "data", "tuning", "rl", "profiler"}
FRAMEWORKS_OWN = """
    max_new_tokens max_batch_size colocate dpo_loss_type hf_save_dir tokenizer_padding_side
    moe_token_dispatcher_type
""".split()  # noqa: SIM905
# These translate the synonyms, and need nothing but the options.
TRANSLATORS = "follow_coc_synonyms follow_dispatch_synonyms follow_compute_mode swap_core_output"
SYNONYMS = """
    mla_up_proj_tp_overlap coc_mode moe_fb_overlap loss_compute_mode
    use_fused_moe_token_permute_and_unpermute mla_swap_core_attn_out
    topk_softmax_in_fp32 mtp_mem_efficient_logits
""".split()  # noqa: SIM905
# Without these, the job is laid out otherwise and computes the same.
SAME_RESULT = "moe_tp_extend_ep disable_gloo_group hccl_op_mode"

FIELDS: dict[str, Any] = {}  # What each config takes, if it has such a field.
_given: dict[str, Any] = {}


def repatch(options: Mapping[str, Any] | Namespace) -> None:
    """Set options for every Megatron config that is made afterwards. Other names are ignored."""
    table = dict(vars(options) if isinstance(options, Namespace) else options)
    given = _given | {x: value for x, value in table.items() if x not in FRAMEWORKS_OWN}
    flags = {
        dest_of(flag.name): flag
        for feature in features()
        for flag in feature.flags
        if flag.parsing and flag.status != "refused" and feature.name not in LAUNCH_FEATURES
    }
    asked = {x: given[x] for x in flags if given.get(x) not in (None, flags[x].default)}
    asked = {x: value for x, value in asked.items() if value or "const" not in _parsing(flags[x])}
    raise_problems([*_refusals(given), *_unfollowed(asked, flags)])
    before, after = _translated({}, flags), _translated(asked, flags)
    FIELDS.clear()
    FIELDS.update({name: value for name, value in after.items() if value != before[name]})
    _given.update({name: given[name] for name in given.keys() & flags.keys()})


def _parsing(flag: Flag) -> dict[str, Any]:
    return flag.parsing or {}


def _translated(asked: dict[str, Any], flags: dict[str, Flag]) -> dict[str, Any]:
    args = Namespace(moe_permute_fusion=False, tensor_model_parallel_size=None)
    vars(args).update({flag.dest: flag.default for flag in all_flags() if flag.parsing})
    for name, value in asked.items():
        setattr(args, flags[name].dest, _parsing(flags[name]).get("const", value))
    for feature in features():
        for translate in feature.translators:
            if translate.__name__ in TRANSLATORS.split():
                translate(args)
    return vars(args)


def _refusals(given: dict[str, Any]) -> Iterator[str]:
    # A framework may pass MindSpeed's defaults too, and these two are 1 by default.
    is_set = {x: value for x, value in given.items() if value and (x[:3], value) != ("tp_", 1)}
    settings = Namespace(**{f"refused_{name}": value for name, value in is_set.items()})
    yield from refused.problems(refused.OF_MINDSPEED, settings)
    yield from refused.problems(refused.IN_FRAMEWORKS, Namespace(**is_set))
    for name in refused.ONLY_FASTER.split():
        if name in is_set:
            log_once(f"{name} has no effect here. It changes speed or memory, and no result.")


def _unfollowed(asked: dict[str, Any], flags: dict[str, Flag]) -> Iterator[str]:
    from dataclasses import fields

    from megatron.core.transformer import MLATransformerConfig

    known = {field.name for field in fields(MLATransformerConfig)}
    for name in asked:
        flag = flags[name]
        if flag.config or flag.dest in known or name in SYNONYMS or flag.status == "no-effect":
            continue
        if name in SAME_RESULT.split():
            log_once(f"{name} has no effect under a framework, which makes the groups itself.")
        else:
            yield f"{name} works only in a launch. Use the framework's own setting for: {flag.note}"


def take_options(config: Any) -> None:
    for name in FIELDS.keys() & config.__dataclass_fields__.keys():
        setattr(config, name, FIELDS[name])
