"""Copying checkpoint files between nodes that share no storage."""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from mindspeed_adapter.checkpoints.ranks import gather, raise_on_all_ranks
from mindspeed_adapter.data.disk import PARTIAL_FILE, atomic_file
from mindspeed_adapter.data.nodes import is_first_on_node, node_name
from mindspeed_adapter.platforms.devices import default_device

CHUNK = 64 << 20


def survey(folder: Path) -> dict[int, dict[str, int]]:
    """For the first rank of each node, the size of each file under `folder` there. A collective."""
    sizes = None
    if is_first_on_node():
        files = (path for path in folder.rglob("*") if not path.name.startswith(PARTIAL_FILE))
        sizes = {str(p.relative_to(folder)): p.stat().st_size for p in files if p.is_file()}
    return {rank: held for rank, held in enumerate(gather(sizes)) if held is not None}


def fetch(folder: Path, is_wanted: Callable[[str], bool]) -> None:
    """Copy to each node the files that its ranks want and only other nodes have. A collective."""
    held = survey(folder)
    sources = {name: rank for rank, sizes in held.items() for name in sizes}
    wishes = gather((node_name(), [name for name in sources if is_wanted(name)]))
    failure = None
    # Every rank walks the same list, so each send meets its receive.
    for target, sizes in held.items():
        wanted = {name for node, names in wishes if node == wishes[target][0] for name in names}
        for name in sorted(wanted - sizes.keys()):
            if dist.get_rank() == sources[name]:
                _send(folder / name, target)
            elif dist.get_rank() == target:
                chunks = _receive(held[sources[name]][name], sources[name])
                try:
                    _write(folder / name, chunks)
                except OSError as error:
                    failure = error
                    deque(chunks, maxlen=0)  # The sender waits until all has been taken.
    with raise_on_all_ranks(
        f"A checkpoint file could not be copied to {folder} ({{}}). Make room there."
    ):
        if failure:
            raise failure


def _send(path: Path, target: int) -> None:
    with open(path, "rb") as stream:
        while chunk := stream.read(CHUNK):
            data = torch.frombuffer(bytearray(chunk), dtype=torch.int8)
            dist.send(data.to(default_device()), target)


def _receive(size: int, source: int) -> Iterator[memoryview]:
    for start in range(0, size, CHUNK):
        data = torch.empty(min(CHUNK, size - start), dtype=torch.int8, device=default_device())
        dist.recv(data, source)
        yield data.cpu().numpy().data


def _write(path: Path, chunks: Iterator[memoryview]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as stream:
        stream.writelines(chunks)
