"""The grouped layouts in which others store experts, as our one tensor for each expert."""

import re
from typing import Any

from torch import Tensor

from mindspeed_adapter.checkpoints.legacy.extended import check_export

# Transformer Engine's `linear_fc1.weight3`.
NUMBERED = re.compile(r"(.*\bexperts)\.(linear_fc[12]\.(?:weight|bias|lora_[AB]))(\d+)")
# Megatron 0.12's GroupedMLP, which MindSpeed-LLM saves.
STACKED = re.compile(r"(.*\bexperts)\.weight([12])")


def is_grouped(key: str) -> bool:
    return bool(NUMBERED.fullmatch(key) or STACKED.fullmatch(key))


def sequential_name(key: str) -> str:
    match = NUMBERED.fullmatch(key)
    return f"{match[1]}.local_experts.{match[3]}.{match[2]}" if match else key


def ungrouped(stored: dict[str, Any], own: dict[str, Any], export: Any = None) -> dict[str, Any]:
    """`stored`, with the experts as `own` has them. What does not fit is left as it is.

    An export passes its settings. A training run has called `check_stacks`.
    """
    result = {}
    for key, value in stored.items():
        if NUMBERED.fullmatch(key):
            result[sequential_name(key) if sequential_name(key) in own else key] = value
        elif match := STACKED.fullmatch(key):
            if export is not None:
                check_export(export, own[f"{match[1]}.local_experts.0.linear_fc2.weight"].shape[1])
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
