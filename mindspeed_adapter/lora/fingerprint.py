"""Frozen weights, recognised by their content: under any layout, and in any file."""

import torch
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.utils import unwrap_model

from mindspeed_adapter.checkpoints.names import is_adapter
from mindspeed_adapter.checkpoints.ranks import gather
from mindspeed_adapter.checkpoints.weights import shards_in
from mindspeed_adapter.hf.adapters import MODULUS, checksum


@torch.no_grad()
def fingerprint(chunks: list, vocabulary: int, with_adapters: bool = False) -> int:
    """The sum of the tensors' checksums. A collective."""
    total = 0
    for model in unwrap_model(chunks):
        for name, entry in model.sharded_state_dict().items():
            for shard in shards_in(entry) if with_adapters or not is_adapter(name) else ():
                if is_main_replica(shard.replica_id):
                    rows = max(vocabulary - shard.global_offset[0], 0)
                    data = shard.data[:rows] if shard.allow_shape_mismatch else shard.data
                    total += checksum(data, shard.global_offset[-1])
    return sum(gather(total)) % MODULUS
