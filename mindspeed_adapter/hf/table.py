"""What a model family's table is made of. One table serves both directions.

"Published" is Hugging Face's side: config.json and its tensors. "Settings" are Megatron's
arguments, and "stored" is a whole tensor as a `torch_dist` checkpoint holds it.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from mindspeed_adapter.checkpoints.names import EMBEDDING, OUTPUT

Shape = tuple[int, ...]
Reader = Callable[[str, tuple[slice, ...]], Tensor]


@dataclass(frozen=True)
class Weight:
    """One stored tensor: the published `parts`, joined along their rows."""

    name: str
    parts: Mapping[str, Shape]
    cut: int | None = None  # The axis that tensor parallelism divides.
    groups: int = 1  # Each part is this many runs of rows, and the parts take turns.
    blocks: tuple[int, ...] = ()  # Row counts that tensor parallelism divides one by one.
    sections: tuple[str, ...] = ()  # `torch_dist` stores each block apart, under these suffixes.
    first_row: int = 0  # Of a section, in its published tensor.
    is_padded: bool = False  # Megatron may hold more rows: the padding of the vocabulary.
    twin: str | None = None  # A second published name of a tied tensor.
    copies: tuple[str, ...] = ()  # Published names that repeat it: written, but never read.
    is_float32: bool = False  # Whatever the model's dtype.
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

    def within(self, ours: str, theirs: str | None = None) -> "Weight":
        """The same weight, named from further out."""
        stack = self.stack and (f"{ours}.{self.key}", *self.stack[1:])
        parts = {f"{theirs}.{name}" if theirs else name: x for name, x in self.parts.items()}
        return replace(self, name=f"{ours}.{self.name}", parts=parts, stack=stack)

    def pieces(self) -> list["Weight"]:
        """What `torch_dist` stores for it: itself, or its sections."""
        if not self.sections:
            return [self]
        published, pieces = next(iter(self.parts)), []
        starts = accumulate(self.blocks, initial=0)
        for suffix, rows, start in zip(self.sections, self.blocks, starts, strict=False):
            stack = self.stack and (f"{self.key}.{suffix}", *self.stack[1:])
            parts = {published: (rows, *self.shape[1:])}
            pieces.append(Weight(f"{self.name}.{suffix}", parts, first_row=start, stack=stack))
        return pieces

    def fits(self, shape: Shape) -> bool:
        """Whether Megatron's whole tensor may have this shape."""
        if self.is_padded:
            return shape[1:] == self.shape[1:] and shape[0] >= self.shape[0]
        return shape == self.shape

    def fill(self, target: Tensor, offset: Shape, read: Reader) -> None:
        """Fill `target`, the box at `offset` of the stored tensor, reading only what it holds."""
        start, stop = offset[0], offset[0] + len(target)
        columns = [slice(at, at + n) for at, n in zip(offset[1:], target.shape[1:], strict=True)]
        at = 0
        for group in range(self.groups):
            for name, shape in self.parts.items():
                count = shape[0] // self.groups
                low, high = max(start, at), min(stop, at + count)
                shift = self.first_row + group * count - at
                if low < high:
                    box = (slice(low + shift, high + shift), *columns)
                    target[low - start : high - start].copy_(read(name, box))
                at += count
        target[max(at - start, 0) :].zero_()

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        """The published tensors in a stored one, without its padding."""
        counts = [shape[0] // self.groups for shape in self.parts.values()]
        pieces = whole[: self.shape[0]].unflatten(0, (self.groups, -1)).split(counts, 1)
        return {name: piece.flatten(0, 1) for name, piece in zip(self.parts, pieces, strict=True)}


def vocabulary(settings: Namespace, published: str) -> Iterator[Weight]:
    """The embedding, which is `published`, and the output layer unless the two are tied."""
    shape = (settings.vocab_size, settings.hidden_size)
    is_tied = not settings.untie_embeddings_and_output_weights
    twin = "lm_head.weight" if is_tied else None
    yield Weight(EMBEDDING, {published: shape}, 0, is_padded=True, twin=twin)
    if not is_tied:
        yield Weight(OUTPUT, {"lm_head.weight": shape}, 0, is_padded=True)


def in_layer(settings: Namespace, layer: int, weights: Iterable[Weight]) -> Iterator[Weight]:
    """Give weights that are named within a transformer layer their full names on both sides."""
    # As `TransformerBlock.sharded_state_dict` decides.
    frequency = getattr(settings, "moe_layer_freq", None) or 1
    is_uniform = isinstance(frequency, int) and frequency <= 1
    is_stacked = is_uniform and not getattr(settings, "hetereogenous_dist_checkpoint", False)
    for weight in weights:
        named = weight.within(f"decoder.layers.{layer}", f"model.layers.{layer}")
        sizes = (settings.num_layers, *(weight.stack[2] if weight.stack else ()))
        stack = (f"decoder.layers.{weight.key}", (layer, *weight.index), sizes)
        yield replace(named, stack=stack) if is_stacked else named


@dataclass(frozen=True)
class Option:
    """Settings that config.json spells in another way."""

    settings: Callable[[Any], dict[str, Any]]  # From a transformers config.
    config: Callable[[Namespace], dict[str, Any]]  # To entries of config.json.


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    aliases: tuple[str, ...]  # MindSpeed's values of --model-type-hf.
    copied: Mapping[str, str]  # A setting, and the entry of config.json with the same value.
    fixed: Mapping[str, Any]  # Settings that every model of the family has.
    options: tuple[Option, ...]
    weights: Callable[[Namespace], Iterable[Weight]]
    ignored: tuple[str, ...] = ()  # Endings of published tensors that are computed, not learned.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # For runs, unless a flag is given.
    published_code: str | None = None  # The class in `auto_map` that the table stands in for.

    def settings(self, config: Any) -> dict[str, Any]:
        found = {dest: getattr(config, entry) for dest, entry in self.copied.items()}
        found |= self.fixed
        for option in self.options:
            found |= option.settings(config)
        return found

    def config(self, settings: Namespace) -> dict[str, Any]:
        entries = {"architectures": [self.architecture], "model_type": self.model_type}
        entries |= {entry: getattr(settings, dest) for dest, entry in self.copied.items()}
        for option in self.options:
            entries |= option.config(settings)
        return entries
