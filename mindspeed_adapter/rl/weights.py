"""A Megatron model's weights as Hugging Face tensors, gathered on one rank of each stage."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.utils import unwrap_model
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.checkpoints.ranks import gather
from mindspeed_adapter.checkpoints.weights import shards_in
from mindspeed_adapter.hf.source import Source, report
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.models.weights import Joining, WeightMapping
from mindspeed_adapter.platforms.devices import default_device


class Publisher:
    """Megatron says, for any layout, which shard of which full tensor each rank holds."""

    def __init__(self, args: Namespace, chunks: list) -> None:
        self.chunks, self.source = unwrap_model(chunks), Source(args.hf_model)
        self.stage = mpu.get_pipeline_model_parallel_rank()
        own = [(key, bounds, s.data.dtype) for key, bounds, s in self._shards()]
        everyone = gather((self.stage, own))
        self.sender = [stage for stage, _ in everyone].index(self.stage)
        self.all_bounds = defaultdict(list)
        for rank, (stage, shards) in enumerate(everyone):
            for key, bounds, dtype in shards if stage == self.stage else ():
                self.all_bounds[key].append((rank, bounds, dtype))
        weights = self.source.open(describe(vars(args)))
        table = {(x.key, x.index): x for weight in weights for x in weight.pieces()}
        held = {key for _, shards in everyone for key, _, _ in shards}
        report(
            [f"The model has no {w.name}. Check --spec." for k, w in table.items() if k not in held]
            + [f"{args.hf_model} has no tensor for {key[0]}." for key in held - table.keys()]
        )
        firsts = ((weight, weight.pieces()[0]) for weight in weights)
        self.weights = [weight for weight, x in firsts if (x.key, x.index) in self.all_bounds]

    @property
    def is_sender(self) -> bool:
        return dist.get_rank() == self.sender

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A collective, once exhausted. Only the sender gets tensors, one at a time."""
        joining = Joining()
        own = {(key, bounds): shard.data.detach() for key, bounds, shard in self._shards()}
        for weight in self.weights:
            pieces = [self._gather(piece, own) for piece in weight.pieces()]
            if not self.is_sender:
                continue
            whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            for name, part in joining.add(weight, whole).items():
                for each in (name, weight.tied_to):
                    if each in self.source.paths:
                        yield each, part.to(self.source.dtype(each))

    def _gather(self, weight: WeightMapping, own: dict) -> Any:
        """The full tensor, on the sender."""
        all_bounds = self.all_bounds[key := (weight.key, weight.index)]
        if not self.is_sender:
            for rank, bounds, _ in all_bounds:
                if rank == dist.get_rank():
                    dist.send(own[key, bounds].contiguous(), self.sender)
            # Sends that were queued together would time out behind a slow encoder.
            return platforms.current().runtime.synchronize()
        axes = range(len(weight.shape))
        shape = [max(bounds[axis][1] for _, bounds, _ in all_bounds) for axis in axes]
        whole = torch.empty(shape, dtype=all_bounds[0][2], device=default_device())
        for rank, bounds, _ in all_bounds:
            target = whole[tuple(slice(*ends) for ends in bounds)]
            if (piece := own.get((key, bounds))) is None:
                dist.recv(piece := target.new_empty(target.shape), rank)
            target.copy_(piece)
        return whole

    def _shards(self) -> Iterator[tuple[tuple, tuple, Any]]:
        """The key in the table, the box, and the shard, of all that this rank answers for."""
        for shard in shards_in([chunk.sharded_state_dict() for chunk in self.chunks]):
            if is_main_replica(shard.replica_id):
                stacked, offset = shard.prepend_axis_num, shard.global_offset
                ends = zip(offset[stacked:], shard.local_shape, strict=True)
                bounds = tuple((start, start + size) for start, size in ends)
                yield (shard.key, tuple(offset[:stacked])), bounds, shard
