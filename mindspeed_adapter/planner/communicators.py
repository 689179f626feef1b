"""The communicators that torch_npu opens for a rank, and the buffers that HCCL gives each."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.core import mpu

from mindspeed_adapter.errors import AdapterError

MIB = 2**20
BUFFER, P2P_BUFFER, KEY = "HCCL_BUFFSIZE", "P2P_HCCL_BUFFSIZE", "hccl_buffer_size"


@dataclass(frozen=True)
class Communicator:
    group: str  # Megatron's description of the process group.
    ranks: list[int]
    buffer: int  # In MiB, as HCCL is told.
    set_by: str  # One of the two variables, or hccl_buffer_size.

    @property
    def size(self) -> int:
        return 2 * self.buffer * MIB  # One buffer to send, and one to receive.


def default_buffers() -> tuple[int, int]:
    """Those of a group's communicator and of a pair's, from this process's environment."""
    sizes = []
    for name, default, least in ((BUFFER, 200, 1), (P2P_BUFFER, 20, 0)):
        text = os.environ.get(name, str(default)).strip()
        if not text.isdecimal() or int(text) < least:
            raise AdapterError(f"{name} is {text!r}. Set it to a number of MB, at least {least}.")
        sizes.append(int(text))
    return sizes[0], sizes[1]


def configured_buffer(name: str, settings: dict[str, dict]) -> int | None:
    """Stands for Megatron's `get_nccl_options`, so that each group is made with its own size."""
    size = settings.get(name, {}).get(KEY)
    if size is not None and (type(size) is not int or size < 1):
        raise AdapterError(
            f"--nccl-communicator-config-path gives {name} the hccl_buffer_size {size!r}. Write a "
            "number of MB, at least 1."
        )
    return size


def opened(used: Iterable[Any], buffers: dict[Any, int | None], config: Any) -> list[Communicator]:
    """`used` are the groups of a step's collectives, and `buffers` their configured sizes.

    A group opens its communicator at its first use, even if it has one rank. Batched sends share
    that, but a single send has one for its pair of ranks, unless P2P_HCCL_BUFFSIZE is 0.
    """
    buffer, p2p_buffer = default_buffers()
    world, pipeline = dist.group.WORLD, mpu.get_pipeline_model_parallel_group()
    groups: list[Any] = [world, *used]
    pairs: list[tuple[Any, int]] = []
    if config.schedules_method:
        groups.append(pipeline)
        ranks, here = dist.get_process_group_ranks(pipeline), pipeline.rank()
        peers = [ranks[n] for n in (here - 1, here + 1) if 0 <= n < len(ranks) and p2p_buffer]
        pairs = [(group, peer) for group in (pipeline, world) for peer in peers]
    elif pipeline.size() > 1:
        if config.batch_p2p_comm or not p2p_buffer or config.variable_seq_lengths:
            groups.append(pipeline)
        if p2p_buffer and not config.batch_p2p_comm:
            # Two stages send one way over the world's group, so that both ways can overlap.
            pairs = [
                (pipeline, mpu.get_pipeline_model_parallel_next_rank()),
                (
                    world if pipeline.size() == 2 else pipeline,
                    mpu.get_pipeline_model_parallel_prev_rank(),
                ),
            ]
    return [
        Communicator(
            x.group_desc,
            dist.get_process_group_ranks(x),
            buffers.get(x) or buffer,
            KEY if buffers.get(x) else BUFFER,
        )
        for x in dict.fromkeys(groups)
        if "_GLOO" not in x.group_desc
    ] + [
        Communicator(x.group_desc, sorted((dist.get_rank(), peer)), p2p_buffer, P2P_BUFFER)
        for x, peer in pairs
    ]
