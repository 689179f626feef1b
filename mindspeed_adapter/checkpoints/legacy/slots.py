"""MindSpeed numbers its layers with gaps, where `--noop-layers` leaves a place empty."""

import re
from collections.abc import Iterable
from typing import Any

LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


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
