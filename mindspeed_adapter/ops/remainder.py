"""An fp32 value as its bf16 rounding and a 16-bit remainder, with no bit lost.

Read as integers, `value = (weight << 16) + lower`. The remainder is signed, so the weight is the
nearest bf16 and not a truncation, and a remainder of zero means that the weight is the value.

Only contiguous casts, `nan_to_num`, and int32 addition and masking are used. torch_npu has a kernel
for each, and no integer overflows or leaves its dtype's range, where devices differ.
"""

from math import inf, nan

import torch
from torch import Tensor

HALF_STEP = 1 << 15
UPPER_BITS = -(1 << 16)


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """weight: bf16 [N], lower: int16 [N]. Returns a new fp32 [N]."""
    values = weight.float()
    values.view(torch.int32).add_(remainder)
    return values


def split_(values: Tensor, weight: Tensor, remainder: Tensor) -> None:
    """Write fp32 `values` [N] to `weight` and `lower`. `values` is scratch, and is destroyed.

    Ties round away from zero: 16 bits cannot tell a tie that went up from one that went down.
    A NaN stays a NaN, without its sign or payload.
    """
    # Rounding would carry some NaNs to zero, such as the 0x7FFFFFFF that accelerators produce.
    bits = values.nan_to_num_(nan, inf, -inf).view(torch.int32)
    rounded = (bits + HALF_STEP).bitwise_and_(UPPER_BITS)
    weight.copy_(rounded.view(torch.float32))
    remainder.copy_(bits.sub_(rounded))
