"""Block-scaled FP8 weights: each block of a matrix has a factor, in a tensor beside it."""

from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.models.weights import Shape

SUFFIX = "_scale_inv"  # Despite the name, it multiplies.
DTYPES = ("F8_E4M3", "float8_e4m3fn")  # As safetensors and torch spell it.


def block_size(config: dict[str, Any]) -> Shape | None:
    """The rows and columns that share a factor, if config.json describes a quantized model."""
    match config.get("quantization_config") or None:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
    raise AdapterError(
        "The only quantization_config that is supported has the quant_method fp8 and a "
        "weight_block_size. Use the unquantized model."
    )


def scales_shape(shape: Shape, block: Shape) -> Shape:
    """The last blocks may be cut short."""
    return tuple(-(-length // size) for length, size in zip(shape, block, strict=False))


def dequantise(values: Tensor, scales: Tensor, corner: Shape, block: Shape) -> Tensor:
    """values: the shard at `corner` of a matrix. scales: all of that matrix's. Returns float32."""
    result = values.float()
    (top, left), (height, width) = corner, block
    columns = torch.arange(left, left + values.shape[1]) // width
    for row in range(top // height, -(-(top + len(values)) // height)):
        result[max(row * height - top, 0) : (row + 1) * height - top] *= scales[row, columns]
    return result
