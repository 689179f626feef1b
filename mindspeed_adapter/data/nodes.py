"""Nodes that do not share their folders."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch.distributed as dist

from mindspeed_adapter.data.disk import atomic_file
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.patching.swap import swapped


def has_shared_storage() -> bool:
    """False under `--no-shared-storage`."""
    return not script_flag("no_shared_storage")


def node_name() -> str:
    return os.environ.get("GROUP_RANK") or socket.gethostname()


def is_first_on_node(takes_part: bool = True) -> bool:
    """Whether this is the lowest rank of its node among those that take part. A collective."""
    node = node_name()
    nodes: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(nodes, node if takes_part else None)
    return takes_part and nodes.index(node) == dist.get_rank()


@contextmanager
def first_on_node_acts_as_rank_0(takes_part: bool) -> Iterator[None]:
    """Megatron's dataset code, which writes its indices on rank 0, writes them once a node."""
    rank = 0 if is_first_on_node(takes_part) else dist.get_rank()
    real_rank, real_save = dist.get_rank, numpy.save

    def get_rank(group: Any = None) -> int:
        return rank if group is None else real_rank(group)

    def save(path: str, *args: Any, **kwargs: Any) -> None:
        # The flag is often passed where folders are shared after all, and then nodes race.
        with atomic_file(Path(path)) as stream:
            real_save(stream, *args, **kwargs)

    with swapped(dist, get_rank=get_rank), swapped(numpy, save=save):
        yield
