"""How a tensor of Megatron's is made of Hugging Face tensors. One table serves both directions.

Megatron's is the full tensor, as a `torch_dist` checkpoint holds it.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"

Shape = tuple[int, ...]
Reader = Callable[[str, tuple[slice, ...]], Tensor]


class View(NamedTuple):
    """Where a part lies that is only some of a Hugging Face tensor."""

    name: str
    shape: Shape
    # A view of the tensor, or of one expert's slice, with the part's elements in their order.
    pick: Callable[[Tensor], Tensor] = lambda x: x
    expert: int | None = None
    first_row: int | None = None  # If the part is consecutive rows, which can be read alone.


def runs(name: str, rows: dict[str, int], groups: int, *rest: int) -> dict[str, View]:
    """The parts of a tensor that has `groups` runs of each of `rows`, which take turns."""

    def view(start: int, stop: int) -> View:
        own = slice(start // groups, stop // groups)
        shape = (sum(rows.values()), *rest)
        first = start if groups == 1 else None
        return View(name, shape, lambda x: x.unflatten(0, (groups, -1))[:, own], first_row=first)

    ends = list(accumulate(rows.values(), initial=0))
    return dict(zip(rows, map(view, ends, ends[1:]), strict=True))


@dataclass(frozen=True)
class WeightMapping:
    """One tensor of Megatron's: the Hugging Face `parts`, joined along their rows."""

    name: str
    parts: Mapping[str, Shape]
    partition_dim: int | None = None  # The axis that tensor parallelism divides.
    groups: int = 1  # Each part is this many runs of rows, and the parts take turns.
    partition_sizes: tuple[int, ...] = ()  # Runs of rows that it divides one by one.
    sections: tuple[str, ...] = ()  # `torch_dist` stores those apart, under these suffixes.
    first_row: int = 0  # Of a section, in its Hugging Face tensor.
    is_padded: bool = False  # Megatron may hold more rows: the padding of the vocabulary.
    tied_to: str | None = None  # The second Hugging Face name of a tied tensor.
    copies: tuple[str, ...] = ()  # Hugging Face names that repeat it: written, but never read.
    is_float32: bool = False  # Whatever the model's dtype.
    peft_adapts: bool = True
    views: Mapping[str, View] = field(default_factory=dict)  # Of the parts that are not tensors.
    # `torch_dist` stacks like tensors under one key: the key, the place in it, and its size.
    stack: tuple[str, Shape, Shape] | None = None

    @property
    def key(self) -> str:
        return self.stack[0] if self.stack else self.name

    @property
    def index(self) -> Shape:
        return self.stack[1] if self.stack else ()

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def stored(self) -> dict[str, Shape]:
        """The Hugging Face tensors that hold its parts."""
        views = (self.views.get(name) or View(name, shape) for name, shape in self.parts.items())
        return {view.name: view.shape for view in views}

    def renamed(self, rename: Callable[[str], str]) -> "WeightMapping":
        """With other names on Hugging Face's side."""
        return replace(
            self,
            parts={rename(name): shape for name, shape in self.parts.items()},
            views={rename(n): x._replace(name=rename(x.name)) for n, x in self.views.items()},
            tied_to=self.tied_to and rename(self.tied_to),
            copies=tuple(map(rename, self.copies)),
        )

    def within(self, ours: str, theirs: str | None = None) -> "WeightMapping":
        """The same weight, named from further out."""
        stack = self.stack and (f"{ours}.{self.key}", *self.stack[1:])
        weight = self.renamed(lambda name: f"{theirs}.{name}") if theirs else self
        return replace(weight, name=f"{ours}.{self.name}", stack=stack)

    def pieces(self) -> list["WeightMapping"]:
        """What `torch_dist` stores for it: itself, or its sections."""
        if not self.sections:
            return [self]
        # Each section is a part, or else they all lie in one.
        is_cut, pieces = len(self.parts) != len(self.sections), []
        names = [next(iter(self.parts))] * len(self.sections) if is_cut else self.parts
        starts = accumulate(self.partition_sizes, initial=0)
        for suffix, rows, start, name in zip(
            self.sections, self.partition_sizes, starts, names, strict=False
        ):
            stack = self.stack and (f"{self.key}.{suffix}", *self.stack[1:])
            piece = WeightMapping(f"{self.name}.{suffix}", {name: (rows, *self.shape[1:])})
            pieces.append(replace(piece, first_row=start * is_cut, stack=stack, views=self.views))
        return pieces

    def fits(self, shape: Shape) -> bool:
        """Whether Megatron's full tensor may have this shape."""
        if self.is_padded:
            return shape[1:] == self.shape[1:] and shape[0] >= self.shape[0]
        return shape == self.shape

    def fill(self, target: Tensor, offset: Shape, read: Reader) -> None:
        """Fill `target`, the shard at `offset` of Megatron's tensor, reading only what it holds."""
        start, stop = offset[0], offset[0] + len(target)
        columns = [slice(at, at + n) for at, n in zip(offset[1:], target.shape[1:], strict=True)]
        at = 0
        for group in range(self.groups):
            for name, shape in self.parts.items():
                count = shape[0] // self.groups
                low, high = max(start, at), min(stop, at + count)
                shift = self.first_row + group * count - at
                if low < high:
                    index = (slice(low + shift, high + shift), *columns)
                    target[low - start : high - start].copy_(self._read(read, name, index))
                at += count
        target[max(at - start, 0) :].zero_()

    def _read(self, read: Reader, name: str, index: tuple[slice, ...]) -> Tensor:
        if (view := self.views.get(name)) is None:
            return read(name, index)
        if (at := view.first_row) is not None:
            return read(view.name, (slice(at + index[0].start, at + index[0].stop), *index[1:]))
        bounds = [slice(0, size) for size in view.shape]
        if view.expert is None:
            return view.pick(read(view.name, tuple(bounds))).reshape(self.parts[name])[index]
        whole = read(view.name, (slice(view.expert, view.expert + 1), *bounds[1:]))[0]
        return view.pick(whole).reshape(self.parts[name])[index]

    def split(self, full: Tensor) -> dict[str, Tensor]:
        """The parts in Megatron's tensor, without its padding."""
        counts = [shape[0] // self.groups for shape in self.parts.values()]
        pieces = full[: self.shape[0]].unflatten(0, (self.groups, -1)).split(counts, 1)
        return {name: piece.flatten(0, 1) for name, piece in zip(self.parts, pieces, strict=True)}


def sectioned(name: str, parts: dict, rows: dict[str, int], **more: Any) -> WeightMapping:
    """A weight whose sections, of those `rows`, are each divided and stored apart."""
    sizes = tuple(rows.values())
    return WeightMapping(name, parts, 0, partition_sizes=sizes, sections=tuple(rows), **more)


class Joining:
    """Turns Megatron's tensors into Hugging Face's, one of which may take several to fill."""

    def __init__(self) -> None:
        self.unfinished: dict[str, tuple[Tensor, int]] = {}

    def add(self, weight: WeightMapping, full: Tensor) -> dict[str, Tensor]:
        """Returns those that are now whole."""
        found = {}
        for name, part in weight.split(full).items():
            if (view := weight.views.get(name)) is None:
                found[name] = part
                continue
            held = self.unfinished.pop(view.name, None)
            whole, filled = held or (part.new_empty(view.shape), 0)
            whole = whole.to(torch.promote_types(whole.dtype, part.dtype))  # LoRA merges in fp32.
            target = view.pick(whole if view.expert is None else whole[view.expert])
            target.copy_(part.reshape(target.shape))
            if (filled := filled + part.numel()) < whole.numel():
                self.unfinished[view.name] = (whole, filled)
            else:
                found[view.name] = whole
        return found


def vocabulary(args: Namespace, hf_name: str) -> Iterator[WeightMapping]:
    """The embedding, which is `hf_name`, and the output layer unless the two are tied."""
    shape = (args.vocab_size, args.hidden_size)
    is_tied = not args.untie_embeddings_and_output_weights
    tied_to = "lm_head.weight" if is_tied else None
    yield WeightMapping(EMBEDDING, {hf_name: shape}, 0, is_padded=True, tied_to=tied_to)
    if not is_tied:
        yield WeightMapping(OUTPUT, {"lm_head.weight": shape}, 0, is_padded=True)


def in_layer(
    args: Namespace, layer: int, weights: Iterable[WeightMapping]
) -> Iterator[WeightMapping]:
    """Give weights that are named within a transformer layer their full names on both sides."""
    # As `TransformerBlock.sharded_state_dict` decides.
    is_uniform = args.moe_layer_freq == 1
    is_stacked = is_uniform and not getattr(args, "hetereogenous_dist_checkpoint", False)
    for weight in weights:
        named = weight.within(f"decoder.layers.{layer}", f"model.layers.{layer}")
        sizes = (args.num_layers, *(weight.stack[2] if weight.stack else ()))
        stack = (f"decoder.layers.{weight.key}", (layer, *weight.index), sizes)
        yield replace(named, stack=stack) if is_stacked else named
