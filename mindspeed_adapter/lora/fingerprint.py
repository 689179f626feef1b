"""Frozen weights, recognised by their content: under any layout, and in any file."""

from typing import Any

import torch
from megatron.core import mpu
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
    is_main_replica,
)
from megatron.core.utils import unwrap_model

from mindspeed_adapter.checkpoints.names import is_adapter
from mindspeed_adapter.checkpoints.ranks import gather
from mindspeed_adapter.hf.adapters import MODULUS, checksum


@torch.no_grad()
def fingerprint(chunks: list, vocabulary: int, with_adapters: bool = False) -> int:
    """The sum of the tensors' checksums. A collective."""
    total, group = 0, mpu.get_data_parallel_group(with_context_parallel=True)
    for model in unwrap_model(chunks):
        for name, entry in model.sharded_state_dict(metadata={"dp_cp_group": group}).items():
            built: Any = entry.build() if isinstance(entry, ShardedTensorFactory) else entry
            for shard in nested_values([built]) if with_adapters or not is_adapter(name) else ():
                if isinstance(shard, ShardedTensor) and is_main_replica(shard.replica_id):
                    rows = max(vocabulary - shard.global_offset[0], 0)
                    data = shard.data[:rows] if shard.allow_shape_mismatch else shard.data
                    total += checksum(data, shard.global_offset[-1])
    return sum(gather(total)) % MODULUS
