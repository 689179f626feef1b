"""How a tensor of Megatron's is made of Hugging Face tensors. One table serves both directions.

Megatron's is the full tensor, as a `torch_dist` checkpoint holds it.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"

Shape = tuple[int, ...]
Reader = Callable[[str, tuple[slice, ...]], Tensor]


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

    def within(self, ours: str, theirs: str | None = None) -> "WeightMapping":
        """The same weight, named from further out."""
        stack = self.stack and (f"{ours}.{self.key}", *self.stack[1:])
        parts = {f"{theirs}.{name}" if theirs else name: x for name, x in self.parts.items()}
        return replace(self, name=f"{ours}.{self.name}", parts=parts, stack=stack)

    def pieces(self) -> list["WeightMapping"]:
        """What `torch_dist` stores for it: itself, or its sections."""
        if not self.sections:
            return [self]
        hf_name, pieces = next(iter(self.parts)), []
        starts = accumulate(self.partition_sizes, initial=0)
        for suffix, rows, start in zip(self.sections, self.partition_sizes, starts, strict=False):
            stack = self.stack and (f"{self.key}.{suffix}", *self.stack[1:])
            parts = {hf_name: (rows, *self.shape[1:])}
            pieces.append(
                WeightMapping(f"{self.name}.{suffix}", parts, first_row=start, stack=stack)
            )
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
                    target[low - start : high - start].copy_(read(name, index))
                at += count
        target[max(at - start, 0) :].zero_()

    def split(self, full: Tensor) -> dict[str, Tensor]:
        """The Hugging Face tensors in Megatron's, without its padding."""
        counts = [shape[0] // self.groups for shape in self.parts.values()]
        pieces = full[: self.shape[0]].unflatten(0, (self.groups, -1)).split(counts, 1)
        return {name: piece.flatten(0, 1) for name, piece in zip(self.parts, pieces, strict=True)}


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
