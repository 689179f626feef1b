"""Tensors with a shape and no memory, in a process that stands in for one rank.

Meta tensors would not do: routing and packing read counts and offsets on the host. So these are CPU
tensors. Integers and scalars are really computed. All other tensors lie on the same read-only zero
pages, and an operator on them only makes outputs of the right shape.
"""

import functools
import math
import mmap
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

SEQUENCES = (list, tuple)
INDEX_DTYPES = (torch.int64, torch.int32, torch.uint8, torch.bool)
MOST_INDICES, MOST_SCALARS = 1 << 26, 16
# They read or write no element, though their schemas do not say so.
NO_ARITHMETIC = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.set_)


@dataclass(eq=False)
class Pool:
    """The bytes in the device's memory, or in the host's."""

    live: int = 0
    peak: int = 0


@dataclass(eq=False)
class Block:
    """One storage. Its `size` is 0 once it is freed."""

    pool: Pool
    is_fake: bool
    reference: weakref.ref
    size: int = 0

    def resize(self, size: int) -> None:
        self.pool.live += size - self.size
        self.pool.peak, self.size = max(self.pool.peak, self.pool.live), size


class FakeTensorMode(TorchDispatchMode):
    """Counts the bytes that the tensors made inside it would hold. `collective` stands for c10d."""

    def __init__(self, collective: Callable[[Any, tuple], Any]) -> None:
        super().__init__()
        self.collective = collective
        self.blocks: dict[int, Block] = {}
        self.device, self.host = Pool(), Pool()
        self.is_next_on_host = False
        self.shapes: dict[tuple, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled, and the guard is a fifth of an operator's time.

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """Stands for `UntypedStorage.resize_`, with which outputs are dropped and refilled."""
        if block := self.blocks.get(id(storage)):
            block.resize(size)

    def note_placement(self, options: dict[str, Any]) -> None:
        """Give it each factory's keywords. Only for the host does code spell the device out."""
        self.is_next_on_host = options.get("device") == "cpu" or bool(options.get("pin_memory"))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs, on_host, self.is_next_on_host = kwargs or {}, self.is_next_on_host, False
        if _is_free(func):
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            return self.collective(func, args)
        fakes = [x for x in tensors_in((*args, *kwargs.values())) if self.is_fake(x)]
        if places := _written(func):
            if not fakes:
                return func(*args, **kwargs)
            written = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
            return (None, written[0], tuple(written))[min(2, len(func._schema.returns))]
        if fakes and "device" not in kwargs:
            on_host = all(self.blocks[id(x.untyped_storage())].pool is self.host for x in fakes)
        pool = self.host if on_host else self.device
        result = self._on_meta(func, args, kwargs)
        outputs = tensors_in(result)
        if not outputs or (not fakes and all(map(_is_computed, outputs))):
            result = func(*args, **kwargs)
            for x in tensors_in(result):
                self._add(x, pool, is_fake=False)
            return result
        # The bits of a float, viewed as integers, are no indices.
        is_bits = any(x.dtype == torch.int32 for x in fakes)
        result = _mapped(result, lambda x: self._zeros(x, pool, is_bits or not _is_computed(x)))
        if func is aten.topk.default and not self.is_fake(result[1]):
            _deal_in_turn(result[1], args[0], *args[2:3])
        return result

    def is_fake(self, tensor: Tensor) -> bool:
        block = self.blocks.get(id(tensor.untyped_storage()))
        return block is not None and block.is_fake

    def _on_meta(self, func: Any, args: tuple, kwargs: dict) -> Any:
        """The outputs as meta tensors, or None where they depend on values."""
        key = (func, _mapped((args, tuple(kwargs.items())), _layout, typed=True))
        if key not in self.shapes:
            options = {name: _mapped(x, _meta) for name, x in kwargs.items()}
            if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
                options |= {"device": torch.device("meta"), "pin_memory": None}
            try:
                self.shapes[key] = func(*_mapped(args, _meta), **options)
            except RuntimeError:  # If the call itself is wrong, the real one will say so.
                self.shapes[key] = None
        return self.shapes[key]

    def _zeros(self, like: Tensor, pool: Pool, is_fake: bool) -> Tensor:
        size = like.untyped_storage().nbytes()
        if is_fake and size:
            flat = torch.frombuffer(_zero_pages(size.bit_length()), dtype=torch.uint8, count=size)
        else:
            flat = torch.zeros(size, dtype=torch.uint8)
        x = flat.new_empty(0, dtype=like.dtype)
        self._add(x.set_(flat.untyped_storage(), 0, like.shape, like.stride()), pool, is_fake)
        return x

    def _add(self, tensor: Tensor, pool: Pool, is_fake: bool) -> None:
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self.blocks:
            reference = weakref.ref(storage, lambda _: self.blocks.pop(key).resize(0))
            self.blocks[key] = Block(pool, is_fake, reference)
            self.blocks[key].resize(storage.nbytes())


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, SEQUENCES):
        return [x for each in value for x in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _mapped(value: Any, change: Callable[[Tensor], Any], typed: bool = False) -> Any:
    """With `typed`, 1 and 1.0 stay apart, since they give results of different dtypes."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, SEQUENCES):
        return tuple([_mapped(each, change, typed) for each in value])
    return (type(value), value) if typed else value


def _layout(x: Tensor) -> tuple:
    return x.shape, x.stride(), x.dtype


def _meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _is_computed(x: Tensor) -> bool:
    return x.numel() <= (MOST_INDICES if x.dtype in INDEX_DTYPES else MOST_SCALARS)


@functools.cache
def _is_free(func: Any) -> bool:
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return is_view or func.overloadpacket in NO_ARITHMETIC or func.namespace == "profiler"


@functools.cache
def _zero_pages(bits: int) -> mmap.mmap:
    """The system reserves nothing for pages that cannot be written."""
    return mmap.mmap(-1, 1 << bits, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)


@functools.cache
def _written(func: Any) -> list[tuple[int, str]]:
    """The place and name of each argument that an operator changes, and so returns."""
    return [(at, each.name) for at, each in enumerate(func._schema.arguments) if each.is_write]


def _deal_in_turn(indices: Tensor, scores: Tensor, dim: int = -1) -> None:
    """With no scores to go by, every expert gets an equal share of the tokens."""
    rows = indices.movedim(dim, -1)
    rows.copy_(torch.arange(math.prod(rows.shape)).view(rows.shape) % scores.shape[dim])
