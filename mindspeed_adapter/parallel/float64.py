"""An exact all-reduce of a few float64 numbers, over a backend that has no float64."""

from typing import Any

import torch
import torch.distributed as dist

from mindspeed_adapter.platforms.devices import default_device


def all_reduce_float64(
    tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: dist.ProcessGroup | None = None
) -> None:
    """Reduce a host tensor in place: gather its bits as integers, and reduce them on the host."""
    reducers: dict[Any, Any] = {
        dist.ReduceOp.SUM: torch.sum,
        dist.ReduceOp.AVG: torch.mean,
        dist.ReduceOp.PRODUCT: torch.prod,
        dist.ReduceOp.MIN: torch.amin,
        dist.ReduceOp.MAX: torch.amax,
    }
    bits = tensor.reshape(-1).view(torch.int64).to(default_device())
    every = bits.new_empty(dist.get_world_size(group) * len(bits))
    dist.all_gather_into_tensor(every, bits, group=group)
    tensor.copy_(reducers[op](every.cpu().view(torch.float64).view(-1, *tensor.shape), 0))
