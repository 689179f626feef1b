"""`gather` and `scatter` of long host vectors over a group of devices, a piece at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import scatter as scatter_on_device

from mindspeed_adapter.platforms.devices import default_device

# Elements on a device at a time, over all ranks' pieces.
BUDGET = 1 << 24


def _pieces(length: int, group: Any) -> Iterator[slice]:
    size = max(BUDGET // group.size(), 1)
    return (slice(start, start + size) for start in range(0, length, size))


def gather(tensor: Tensor, parts: list[Tensor] | None, dst: int, group: Any) -> None:
    """Only `dst` passes `parts`. It is an all-gather, since HCCL has no gather of its own."""
    for piece in _pieces(len(tensor), group):
        mine = tensor[piece].to(default_device())
        found = [torch.empty_like(mine) for _ in range(group.size())]
        dist.all_gather(found, mine, group)
        for part, values in zip(parts or (), found, strict=False):
            part[piece].copy_(values)


def scatter(tensor: Tensor, parts: list[Tensor] | None, src: int, group: Any) -> None:
    """Only `src` passes `parts`."""
    for piece in _pieces(len(tensor), group):
        mine = torch.empty_like(tensor[piece], device=default_device())
        sent = parts and [part[piece].to(mine.device, copy=True) for part in parts]
        scatter_on_device(mine, sent, src, group)
        tensor[piece].copy_(mine)
