"""Which rows go to which rank in which stage, worked out on the host from one table of counts."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_adapter.ops.grouped_matmul import Groups
from mindspeed_adapter.platforms.devices import upload


@dataclass(frozen=True)
class Stage:
    experts: slice  # Among this rank's.
    sent: list[int]  # Rows to each expert-parallel rank,
    received: list[int]  # and from each.
    shares: list[int]  # The rows that each expert-tensor-parallel rank receives.
    groups: Groups  # The rows of all those shares, for each expert.
    keys: Tensor | None  # [rows, 1]: each row's expert. None if they arrive in that order.


class ExpertPlanner:
    """Cuts a layer's work into at most `stages` stages.

    A stage takes some of each rank's experts, so no matmul gets smaller and no weight is read
    twice. Only when a rank has too few experts for that are the tokens split into parts as well.
    `everyone` is the group of all `ep` x expert-tensor-parallel ranks, the latter adjacent.
    """

    def __init__(self, experts: int, stages: int, ep: int, everyone: dist.ProcessGroup) -> None:
        self.everyone, self.ep, self.etp = everyone, ep, everyone.size() // ep
        self.local = experts // ep
        self.parts = max(1, stages // self.local)
        runs = np.array_split(np.arange(self.local), min(stages, self.local))
        self.splits = [
            (part, slice(int(run[0]), int(run[-1]) + 1))
            for run in runs
            for part in range(self.parts)
        ]
        # Rows leave in the order of stage, rank and expert. Floats, since top-k takes those.
        keys, used = np.empty((self.parts, ep, self.local), np.float32), 0
        for part, run in self.splits:
            block = keys[part, :, run]
            block[:] = used + np.arange(block.size).reshape(block.shape)
            used += block.size
        self.keys, self.dropped = torch.from_numpy(keys).flatten(1), torch.tensor(used).float()
        self.whole_keys = self.keys[0].int()

    def sort_keys(self, routing_map: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        """routing_map: [T, E] bool. Returns each token's keys and experts, both [T, top_k].

        A token that has lost experts to a capacity limit gets keys that sort after all others.
        """
        tables = (self.keys, self.whole_keys, self.dropped)
        self.keys, self.whole_keys, self.dropped = (upload(x, routing_map.device) for x in tables)
        if self.parts == 1 and (experts := vars(routing_map).get("top_indices")) is not None:
            return self.whole_keys[experts], experts
        parts = zip(routing_map.tensor_split(self.parts), self.keys, strict=True)
        table = _cat([torch.where(chosen, keys, self.dropped) for chosen, keys in parts])
        keys, experts = table.topk(top_k, largest=False)
        return keys.int(), experts

    def counts(self, routing_map: Tensor) -> np.ndarray:
        """Every rank's rows for each part and expert. A collective, and the layer's one wait."""
        counts = _cat([part.sum(0) for part in routing_map.tensor_split(self.parts)])
        if self.everyone.size() > 1:
            own, counts = counts, counts.new_empty(self.everyone.size() * len(counts))
            dist.all_gather_into_tensor(counts, own, self.everyone)
        return counts.cpu().numpy()

    def stages(self, routing_map: Tensor) -> list[Stage]:
        # [source rank, its expert-tensor-parallel rank, part, destination rank, its expert]
        shape = (self.ep, self.etp, self.parts, self.ep, self.local)
        table = self.counts(routing_map).reshape(shape)
        rank, share = divmod(self.everyone.rank(), self.etp)

        arrivals = [table[:, :, part, rank, run].swapaxes(0, 1) for part, run in self.splits]
        sizes = [each.sum((0, 1)) for each in arrivals]
        keys = [_expert_of_each_row(each) for each in arrivals]
        arrays = [*sizes, *(each for each in keys if each is not None)]
        whole = upload(torch.from_numpy(np.concatenate(arrays)), routing_map.device)
        uploaded = whole.split([len(each) for each in arrays])
        uploaded_keys = iter(uploaded[len(sizes) :])
        return [
            Stage(
                experts=run,
                sent=table[rank, share, part, :, run].sum(1).tolist(),
                received=arrivals[index][share].sum(1).tolist(),
                shares=arrivals[index].sum((1, 2)).tolist(),
                groups=Groups(sizes[index].tolist(), uploaded[index]),
                keys=None if keys[index] is None else next(uploaded_keys)[:, None],
            )
            for index, (part, run) in enumerate(self.splits)
        ]


def _expert_of_each_row(arrivals: np.ndarray) -> np.ndarray | None:
    """arrivals: [etp, ep, experts], the counts in the order in which the rows come."""
    experts = arrivals.shape[-1]
    if experts in (1, arrivals.size):
        return None
    return np.repeat(np.arange(arrivals.size) % experts, arrivals.ravel())


def _cat(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
