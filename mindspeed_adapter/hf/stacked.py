"""Experts that a folder holds in two tensors a layer, as transformers does in memory."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from operator import itemgetter

from mindspeed_adapter.models.weights import View, WeightMapping

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
MARK = ".down_proj"


def find(names: Iterable[str]) -> list[str]:
    """The modules whose experts are stacked. A folder may have both kinds."""
    return sorted(name.removesuffix(MARK) for name in names if name.endswith(f".experts{MARK}"))


def as_stored(weights: Iterable[WeightMapping], modules: Collection[str]) -> list[WeightMapping]:
    return [_in_stack(weight, modules) if modules else weight for weight in weights]


def _in_stack(weight: WeightMapping, modules: Collection[str]) -> WeightMapping:
    views = dict(weight.views)
    for name, (rows, *_) in weight.parts.items():
        if weight.stack and (found := EXPERT.fullmatch(name)) and found[1] in modules:
            tensor = found[1] + (MARK if found[3] == "down" else ".gate_up_proj")
            own = slice(rows, None) if found[3] == "up" else slice(rows)
            shape = (weight.stack[2][-1], *weight.shape)
            views.setdefault(name, View(tensor, shape, itemgetter(own), int(found[2])))
    return replace(weight, views=views)
