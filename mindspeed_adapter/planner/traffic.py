"""Collectives among ranks that do not exist, and the bytes that they would send."""

from collections import Counter
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork

from mindspeed_adapter.planner.fake_tensors import FakeTensorMode, tensors_in

# By the start of the name that Megatron gives a group. The others carry only statistics.
KINDS = {
    "tensor": ("TENSOR_MODEL_",),
    "pipeline": ("PIPELINE_", "EMBEDDING_", "POSITION_EMBEDDING_"),
    "data": ("DATA_", "EXPERT_DATA_", "INTRA_PARTIAL_", "HIERARCHICAL_EXPERT_DATA_"),
    "context": ("CONTEXT_", "HIERARCHICAL_CONTEXT_"),
    "expert": ("EXPERT_MODEL_", "EXPERT_TENSOR_PARALLEL_", "EXPERT_TENSOR_AND_"),
}
# By a part of the operator's name: what it is called, and how many times a rank in a ring of n
# sends its input.
COLLECTIVES = {
    "allreduce": ("all-reduce", lambda n: 2 * (n - 1) / n),
    "allgather": ("all-gather", lambda n: n - 1),
    "reduce_scatter": ("reduce-scatter", lambda n: (n - 1) / n),
    "alltoall": ("all-to-all", lambda n: (n - 1) / n),
    "broadcast": ("broadcast", lambda n: min(1, n - 1)),
    "send": ("send", lambda n: 1),
}


class Traffic:
    """`sent` holds this rank's bytes by kind of parallelism and collective; `used`, its groups."""

    def __init__(self) -> None:
        self.sent: Counter[tuple[str, str]] = Counter()
        self.used: dict[dist.ProcessGroup, None] = {}
        self.memory = FakeTensorMode(self.collective)

    def collective(self, func: Any, args: tuple) -> Any:
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        group = dist.ProcessGroup.unbox(given["process_group"])
        self.used[group] = None
        inputs = next((x for name, x in given.items() if name.startswith("input")), args[0])
        for part, (name, times) in COLLECTIVES.items():
            if part in func.__name__:
                share = times(group.size())
                if splits := given.get("input_split_sizes"):
                    share = 1 - splits[group.rank()] / max(1, sum(splits))
                kind = next(
                    (k for k, x in KINDS.items() if group.group_desc.startswith(x)), "other"
                )
                self.sent[kind, name] += round(share * sum(x.nbytes for x in tensors_in(inputs)))
        if "allgather" in func.__name__ or "alltoall" in func.__name__:
            self._echo(tensors_in(args[0]), tensors_in(inputs)[0])
        work = FakeWork().boxed()
        return (None, work, (args[0], work))[len(func._schema.returns)]

    def _echo(self, outputs: list, own: Any) -> None:
        """Every other rank has the counts and indices that this one has."""
        for output in outputs:
            is_whole = own.numel() and output.numel() % own.numel() == 0
            if is_whole and not self.memory.is_fake(output):
                output.copy_(own.flatten().repeat(output.numel() // own.numel()).view(output.shape))
