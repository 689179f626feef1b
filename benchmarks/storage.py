"""Counting the bytes that tensors really hold."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class StorageTracker(TorchDispatchMode):
    """Follows every storage that an operator allocates inside the block.

    Unlike a saved-tensor hook, it also sees what is kept in closures and caches, and it does not
    count a storage that has been emptied.
    """

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    @property
    def live(self) -> int:
        """The bytes allocated inside the block that are still held."""
        return sum(storage.nbytes() for storage in self.storages)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        self.storages.update(s for s in _storages(result) if not any(s is g for g in given))
        self.peak = max(self.peak, self.live)
        return result


def _storages(values: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
