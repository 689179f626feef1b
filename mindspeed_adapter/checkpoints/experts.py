"""The grouped layouts in which others store experts, as our one tensor for each expert."""

import re
from typing import Any

from torch import Tensor

from mindspeed_adapter.errors import AdapterError

# Transformer Engine's `linear_fc1.weight3`.
NUMBERED = re.compile(r"(.*\bexperts)\.(linear_fc[12]\.(?:weight|bias))(\d+)")
# Megatron 0.12's GroupedMLP, which MindSpeed-LLM saves.
STACKED = re.compile(r"(.*\bexperts)\.weight([12])")


def is_grouped(key: str) -> bool:
    return bool(NUMBERED.fullmatch(key) or STACKED.fullmatch(key))


def ungrouped(stored: dict[str, Any], own: dict[str, Any], saved_args: Any) -> dict[str, Any]:
    """`stored`, with the experts as `own` has them. What does not fit is left as it is."""
    result = {}
    for key, value in stored.items():
        if match := NUMBERED.fullmatch(key):
            renamed = f"{match[1]}.local_experts.{match[3]}.{match[2]}"
            result[renamed if renamed in own else key] = value
        elif match := STACKED.fullmatch(key):
            _refuse_whole_experts(saved_args)
            name = f"{match[1]}.local_experts.{{}}.linear_fc{match[2]}.weight"
            result |= _unstacked(value, name, own, is_first=match[2] == "1") or {key: value}
        else:
            result[key] = value
    return result


def _unstacked(stack: Tensor, name: str, own: dict, is_first: bool) -> dict[str, Tensor]:
    """`weight1` is shaped [H, E * N] and `weight2` [E * K, H]. In memory both are [E, in, out]."""
    count = 0
    while name.format(count) in own:
        count += 1
    if not count:
        return {}
    outputs, inputs = own[name.format(0)].shape
    if stack.shape != ((inputs, count * outputs) if is_first else (count * inputs, outputs)):
        return {}
    return {name.format(i): x.t() for i, x in enumerate(stack.reshape(count, inputs, outputs))}


def _refuse_whole_experts(saved_args: Any) -> None:
    """Fewer, wider experts have the same shape, so nothing later would notice."""
    if getattr(saved_args, "moe_tp_extend_ep", False) and saved_args.tensor_model_parallel_size > 1:
        raise AdapterError(
            "The checkpoint was saved with --moe-tp-extend-ep, which lays experts out differently. "
            "Convert it to Hugging Face's format with MindSpeed-LLM, and load that."
        )
