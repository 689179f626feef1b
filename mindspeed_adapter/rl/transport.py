"""Carrying an update's parts to the receivers: through a shared folder, or by broadcast."""

from argparse import Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_adapter import platforms
from mindspeed_adapter.data.disk import atomic_file
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.platforms import npu
from mindspeed_adapter.platforms.devices import default_device


def parts_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.delta"))


def write_part(folder: Path, sender: int, index: int, part: bytes | memoryview) -> None:
    path = folder / f"sender{sender:04d}_part{index:06d}.delta"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            file.write(part)
    except OSError as error:
        raise AdapterError(f"Cannot write the weight update {path}: {error}.") from error


class Channel:
    """One sender, at rank 0, and all the receivers. It leaves torch's default group alone."""

    def __init__(self, args: Namespace, store: Any, sender: int, rank: int, size: int) -> None:
        store = dist.PrefixStore(f"weights/{sender}", store)
        patience = timedelta(seconds=args.rollout_timeout)
        # Neither NCCL nor HCCL lets two ranks of a group share a device.
        self.device = torch.device("cpu") if args.colocate else default_device()
        if (name := self.device.type) == "cpu":
            self.group: Any = dist.ProcessGroupGloo(store, rank, size, patience)
            return
        kind: Any = _hccl() if name == "npu" else dist.ProcessGroupNCCL
        options = kind.Options()
        options._timeout = patience
        if name == "npu":
            options.group_id = f"weights_{sender}"  # HCCL names its communicator by this.
            npu.limit_waits(patience)
        self.group = kind(store, rank, size, options)

    def send(self, part: bytes) -> None:
        """An empty part ends the update."""
        self._broadcast(torch.tensor([len(part)]))
        if part:
            self._broadcast(torch.frombuffer(bytearray(part), dtype=torch.int8))

    def receive(self) -> memoryview | None:
        size = int(self._broadcast(torch.zeros(1, dtype=torch.int64)))
        if not size:
            return None
        part = torch.empty(size, dtype=torch.int8, device=self.device)
        return self._broadcast(part).cpu().numpy().data

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self.group.broadcast([tensor := tensor.to(self.device)], options).wait()
        return tensor


def _hccl() -> Any:
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    return ProcessGroupHCCL


def receive_all(channels: list[Channel], folder: Path) -> None:
    """Spool one update into `folder`. The senders take turns, so that they encode at once."""
    sending, index = dict(enumerate(channels)), 0
    while sending:
        for sender, channel in list(sending.items()):
            if (part := channel.receive()) is None:
                del sending[sender]
            else:
                write_part(folder, sender, index, part)
        index += 1
    if channels[0].device.type != "cpu":
        platforms.current().runtime.empty_cache()  # The device is an engine's.
