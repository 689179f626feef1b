"""MindSpeed numbers its layers with gaps, where `--noop-layers` leaves a place empty."""

import re
from collections.abc import Iterable
from typing import Any

LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


def drop_noop_layers(arguments: dict[str, Any]) -> None:
    """Make a run's or a checkpoint's arguments count real layers. The gaps go to `empty_slots`."""
    if not (given := arguments.get("noop_layers")):
        return
    empty = sorted(map(int, given.split(",") if isinstance(given, str) else given))
    arguments.update(noop_layers=None, empty_slots=empty)
    if (dense := arguments.get("first_k_dense_replace") or 0) > 0:
        arguments["first_k_dense_replace"] = dense - sum(slot < dense for slot in empty)
    if not (slots := arguments.get("num_layers")):
        return
    arguments["num_layers"] = slots - len(empty)
    pattern = arguments.get("moe_layer_freq")
    if isinstance(pattern, int) and pattern > 1:
        pattern = [int(slot % pattern == 0) for slot in range(slots)]
    if isinstance(pattern, list) and len(pattern) == slots:
        arguments["moe_layer_freq"] = [x for slot, x in enumerate(pattern) if slot not in empty]


def layer_numbers(names: Iterable[str]) -> list[int]:
    return sorted({int(layer[1]) for name in names if (layer := LAYER.match(name))})


def without_gaps(weights: dict[str, Any], layers: int) -> dict[str, Any]:
    """A stage's weights with their layers numbered from 0, if there are `layers` of them."""
    numbers = layer_numbers(weights)
    if len(numbers) != layers:  # A layer is missing, and the caller will name it.
        return weights

    def renumber(layer: re.Match) -> str:
        return f"decoder.layers.{numbers.index(int(layer[1]))}."

    return {LAYER.sub(renumber, name): x for name, x in weights.items()}
