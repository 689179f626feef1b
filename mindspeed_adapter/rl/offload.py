"""Lending a trainer's device to the engines.

Storages are emptied and refilled, so every tensor stays the view that it was. Megatron's own
offloading moves tensors, which parts an fp32 optimizer's shards from the weights that they update.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mindspeed_adapter import platforms
from mindspeed_adapter.optim.remainders import split_of
from mindspeed_adapter.platforms.devices import default_device


class Offloaded:
    """Weights and optimizer state wait on the host. Gradients are dropped."""

    def __init__(self, chunks: list, optimizer: Any) -> None:
        runtime = platforms.current().runtime
        runtime.synchronize()
        optimizer.zero_grad()
        buffers = [x for chunk in chunks for x in chunk.buffers + chunk.expert_parallel_buffers]
        gradients = _by_storage(buffer.grad_data for buffer in buffers)
        self.held: list[tuple[UntypedStorage, int, Tensor | None]] = []
        for key, storage in (gradients | (kept := _by_storage(_state(chunks, optimizer)))).items():
            copy = _bytes(storage).to("cpu", copy=True) if key in kept else None
            self.held.append((storage, storage.nbytes(), copy))
            storage.resize_(0)
        runtime.empty_cache()

    def restore(self) -> None:
        while self.held:
            storage, size, copy = self.held.pop()
            storage.resize_(size)
            if copy is None:
                _bytes(storage).zero_()
            else:
                _bytes(storage).copy_(copy)


def _state(chunks: list, optimizer: Any) -> Iterator[Tensor]:
    for chunk in chunks:
        yield from chunk.parameters()
    for each in getattr(optimizer, "chained_optimizers", [optimizer]):
        for param in each.get_parameters():
            yield split.remainder if (split := split_of(param)) else param
            yield from filter(torch.is_tensor, each.optimizer.state.get(param, {}).values())


def _by_storage(tensors: Iterator[Tensor]) -> dict[int, UntypedStorage]:
    storages = (x.untyped_storage() for x in tensors if x.device == default_device())
    return {each.data_ptr(): each for each in storages if each.nbytes() and each.resizable()}


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
