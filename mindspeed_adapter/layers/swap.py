"""Keeping what a layer saves for backward on the host, between its forward and its backward.

Whole storages are sent, so views that share one are copied once and come back with their strides.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.patching.swap import swapped

# The last layer's blocks. They keep their device memory until the next layer has been computed.
_leaving: WeakSet["_Block"] = WeakSet()


@functools.cache
def _side_stream() -> Any:
    return platforms.current().runtime.Stream()


def _main_stream() -> Any:
    return platforms.current().runtime.current_stream()


def _holders(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class _Block:
    """One storage. Autograd owns it, so it is freed as the tensors that it stands for would be."""

    def __init__(self, tensor: Tensor) -> None:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        # The second detach forgets the view's base, which would count as another holder.
        self.flat: Any = tensor.detach().as_strided((length,), (1,), 0).detach()
        self.device = tensor.device
        self.host: Tensor | None = None
        self.copied: Any = None  # The event of a copy that may be in flight.

    def _copy(self, target: Tensor, source: Tensor) -> None:
        stream = _side_stream()
        stream.wait_stream(_main_stream())
        with platforms.current().runtime.stream(stream):
            target.copy_(source, non_blocking=True)
        self.copied = stream.record_event()

    def wait(self) -> None:
        if self.copied is not None:
            _main_stream().wait_event(self.copied)
            self.copied = None

    __del__ = wait  # Or a copy could land in memory that has been handed out again.

    def send(self) -> None:
        self.host = torch.empty_like(self.flat, device="cpu", pin_memory=True)
        self._copy(self.host, self.flat)
        _leaving.add(self)

    def release(self) -> None:
        self.wait()
        self.flat = None

    def fetch(self) -> None:
        _leaving.discard(self)
        if self.flat is None and self.host is not None:
            self.flat = torch.empty_like(self.host, device=self.device)
            self._copy(self.flat, self.host)
        self.host = None


def _unpack(saved: Any) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    block, layout = saved
    block.fetch()
    block.wait()
    return block.flat.as_strided(*layout)


def run_swapping(forward: Callable[[], Any], modules: list[Any], hidden: Tensor) -> Any:
    """Run a layer's `forward`, whose input is `hidden`, and send off what `modules` have saved."""
    # During backward, a layer is being recomputed for immediate use.
    if not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:
        return forward()
    blocks: WeakValueDictionary[tuple, _Block] = WeakValueDictionary()
    device = hidden.device

    def key(tensor: Tensor) -> tuple:
        return tensor.untyped_storage()._cdata, tensor.dtype

    def pack(tensor: Tensor) -> Any:
        if tensor.device != device or not tensor.numel():
            return tensor.detach()
        block = blocks.get(key(tensor)) or blocks.setdefault(key(tensor), _Block(tensor))
        return block, (tensor.shape, tensor.stride(), tensor.storage_offset())

    def saving(original: Callable, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return original(*args, **kwargs)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(swapped(module, forward=functools.partial(saving, module.forward)))
        result = forward()
    while _leaving:
        _leaving.pop().release()
    # Only now is every buffer complete, and is it plain which ones have another holder: weights,
    # tables, outputs that will be recomputed. The caller is about to drop the layer's input.
    alone = _holders(torch.empty(1, device="cpu"))
    for name, block in blocks.items():
        if _holders(block.flat) == alone or name == key(hidden):
            block.send()

    def prefetch(_: Any) -> None:
        """They are sent during the MLP's backward, in the order in which they are needed."""
        for block in reversed(list(blocks.values())):
            block.fetch()

    if result[0].grad_fn is not None:
        result[0].grad_fn.register_prehook(prefetch)
    return result
