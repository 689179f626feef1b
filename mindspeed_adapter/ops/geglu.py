"""GeGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.dispatch import use_kernel


def geglu(x: Tensor, approximate: str = "none") -> Tensor:
    """gelu(first half) * second half.

    x: [..., 2F]. approximate: as in `F.gelu`. Returns [..., F].
    """
    if use_kernel("geglu", x, {"an even width": x.shape[-1] % 2 == 0}):
        kind = int(approximate == "tanh")
        return torch.ops.npu.npu_geglu(x.contiguous(), -1, kind, activate_left=True)[0]
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate=approximate) * up
