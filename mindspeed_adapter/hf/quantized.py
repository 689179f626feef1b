"""Block-scaled weights: FP8 or FP4 values, and a factor for each block in a tensor beside them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.models.weights import Shape

Bounds = tuple[slice, ...]
FP8 = ("F8_E4M3", "float8_e4m3fn")  # As safetensors and torch spell it.
BYTES = ("U8", "I8", "uint8", "int8")
FP4_BLOCK = 32
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # The fourth bit is the sign.


def block_size(config: dict[str, Any]) -> Shape | None:
    """The rows and columns that share a factor, if config.json describes a quantized model."""
    match config.get("quantization_config") or None:
        case None:
            return None
        case {"quant_method": "mxfp4"}:
            return 1, FP4_BLOCK
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
    raise AdapterError(
        "The only quantization_config that is supported has the quant_method mxfp4, or fp8 and a "
        "weight_block_size. Use the unquantized model."
    )


class Quantized(NamedTuple):
    """The stored tensors of one weight, and the shapes that it and its factors have."""

    values: str
    scales: str
    shape: Shape
    scales_shape: Shape
    block: Shape | None  # Of FP8. None is FP4.

    def read(self, read: Callable[[str, Bounds], Tensor], bounds: Bounds) -> Tensor:
        """A shard of the weight, in float32. `read` gives shards of the stored tensors."""
        if self.block:
            scales = _factors(read(self.scales, (slice(None), slice(None))))
            corner = (bounds[0].start, bounds[1].start)
            return _scaled(read(self.values, bounds), scales, corner, self.block)
        packed, scales = (read(name, bounds[:1]) for name in (self.values, self.scales))
        codes = packed.view(torch.uint8)
        table = torch.tensor([*FP4_VALUES, *(-x for x in FP4_VALUES)])
        values = table[torch.stack((codes & 15, codes >> 4), -1).int()].view(*scales.shape, -1)
        whole = (values * _factors(scales)[..., None]).flatten(-2)
        return (whole.mT if whole.dim() == 3 else whole)[(slice(None), *bounds[1:])]


def find(
    shapes: dict[str, Shape], dtypes: dict[str, str], block: Shape
) -> Iterator[tuple[str, Quantized]]:
    """By the name that each has when it is not quantized."""
    for name, shape in shapes.items():
        beside = name.removesuffix("weight") + "scale"  # DeepSeek-V4's spelling.
        if dtypes[name] in FP8:
            scales = beside if beside in shapes else f"{name}_scale_inv"  # It multiplies too.
            counts = tuple(-(-length // size) for length, size in zip(shape, block, strict=False))
            yield name, Quantized(name, scales, shape, counts * (len(shape) == 2), block)
        elif dtypes[name] in BYTES and name.endswith("_blocks") and len(shape) == 4:
            own, (experts, rows, blocks, width) = name.removesuffix("_blocks"), shape
            whole = (experts, 2 * blocks * width, rows)
            yield own, Quantized(name, f"{own}_scales", whole, shape[:3], None)
        elif dtypes[name] in BYTES and name.endswith(".weight") and len(shape) == 2:
            rows, width = shape[0], 2 * shape[1]
            yield name, Quantized(name, beside, (rows, width), (rows, width // FP4_BLOCK), None)


def _factors(scales: Tensor) -> Tensor:
    """One of a single byte is a power of two."""
    if scales.element_size() > 1:
        return scales.float()
    return torch.exp2(scales.view(torch.uint8).float() - 127)


def _scaled(values: Tensor, scales: Tensor, corner: Shape, block: Shape) -> Tensor:
    """values: the shard at `corner` of a matrix. scales: all of that matrix's."""
    result = values.float()
    (top, left), (height, width) = corner, block
    columns = torch.arange(left, left + values.shape[1]) // width
    for row in range(top // height, -(-(top + len(values)) // height)):
        result[max(row * height - top, 0) : (row + 1) * height - top] *= scales[row, columns]
    return result
