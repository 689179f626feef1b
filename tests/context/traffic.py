"""The bytes that a rank hands to its collectives for other ranks, and the least that will do."""

import math
from collections import Counter

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """Counts below `torch.distributed`, where every collective passes. An unknown one raises."""

    def __init__(self):
        super().__init__()
        self.sent, self.calls = 0, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            name = func.overloadpacket.__name__
            self.calls[name] += 1
            self.sent += _bytes_for_others(name, args)
        return func(*args, **(kwargs or {}))


def _bytes_for_others(name, args):
    if name in ("send", "recv_"):
        return sum(x.nbytes for x in args[0]) * (name == "send")
    if name in ("_allgather_base_", "_reduce_scatter_base_"):
        return abs(args[0].nbytes - args[1].nbytes)
    assert name == "alltoall_base_", name
    _, sent, group, _, splits = args[:5]
    group = dist.ProcessGroup.unbox(group)
    own = splits[group.rank()] if splits else len(sent) // group.size()
    return (len(sent) - own) * sent[0].nbytes


def minimum(size, degree, tokens, heads, groups, width, value_width, element):
    """For one layer's forward and backward on one rank, which holds `tokens`. As in the docs."""
    kv = tokens * math.lcm(groups, degree) * (width + value_width)
    exchanged = (tokens * heads * (width + value_width) + kv) * (degree - 1) // degree
    return 2 * exchanged * element + (size // degree - 1) * kv * (2 * element + 4)
