"""For attention that reads the whole sequence's keys, which it can since they are narrow."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.utils import get_pg_rank, get_pg_size
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.token_layout import document_positions, get_cu_seqlens, token_layout
from mindspeed_adapter.ops.indexer import Span
from mindspeed_adapter.parallel.layout import orders


@dataclass
class Batch:
    """What the layers of one forward pass share.

    It travels as `attention_bias`, which Megatron hands to a layer again when it recomputes it.
    """

    tokens: Tensor | None = None  # [B, S / CP].
    padding: Tensor | None = None  # [B, the hidden states' length].
    indices: dict[int, Tensor] = field(default_factory=dict)  # By the choosing layer's number.


def share_batch(block: Any, embedding: Any = None) -> None:
    """Give each call of a block, or of a layer, a `Batch`."""
    tokens: list[Tensor] = []

    def start(_: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if kwargs.get("attention_bias") is not None or kwargs.get("attention_mask") is not None:
            raise AdapterError("Sparse attention takes no mask or bias. Pass None.")
        batch = Batch(tokens.pop() if tokens else None, kwargs.get("padding_mask"))
        return args, kwargs | {"attention_bias": batch}

    def note(_: Any, args: tuple, kwargs: dict) -> None:
        tokens[:] = args[:1] or [kwargs["input_ids"]]

    block.register_forward_pre_hook(start, with_kwargs=True)
    if embedding is not None:
        embedding.register_forward_pre_hook(note, with_kwargs=True)


class WholeSequence:
    """Where a layer's hidden states lie in it. Each gather's backward sums over the ranks."""

    def __init__(self, layer: Any, hidden: Tensor, params: Any, context: Any) -> None:
        if context is not None:
            raise AdapterError("Sparse attention keeps no cache. To generate, run `export-hf`.")
        self.tp, self.cp = layer.pg_collection.tp, layer.pg_collection.cp
        self.sp = self.tp if layer.config.sequence_parallel else None
        self.length = len(hidden) * get_pg_size(self.sp)  # A context-parallel rank's.
        shaped = hidden.new_empty(self.length, hidden.shape[1], 0)
        document_positions(layer.config, shaped, params, self.cp, layer.training)
        self.layout = token_layout(self.length * self.cp.size(), self.cp, get_cu_seqlens(params))

    def over_tp(self, x: Tensor) -> Tensor:
        return _gathered(x, self.sp)

    def own(self, x: Tensor) -> Tensor:
        """The inverse of `over_tp`."""
        return x.chunk(get_pg_size(self.sp))[get_pg_rank(self.sp)]

    def over_cp(self, x: Tensor) -> Tensor:
        if self.cp.size() == 1:
            return x
        order, _ = orders(self.layout, range(self.cp.size()), x.device)
        return _gathered(x, self.cp).index_select(0, order)

    def for_all_heads(self, x: Tensor) -> Tensor:
        """Each tensor-parallel rank's heads give a part of its gradient."""
        if self.sp is not None:  # `over_tp` sums those.
            return x
        return tensor_parallel.copy_to_tensor_model_parallel_region(x, self.tp)

    def own_spans(self, ratio: int) -> Iterator[Span]:
        """Of the hidden states. Each document has a key for every `ratio` tokens, or fewer."""
        ends, count = (0, *self.layout.ends), self.length // get_pg_size(self.sp)
        firsts = list(accumulate((-((a - b) // ratio) for a, b in pairwise(ends)), initial=0))
        for run in self.layout.runs(self.cp.rank()):
            start = run.local - count * get_pg_rank(self.sp)
            if rows := range(max(start, 0), min(start + len(run.tokens), count)):
                position = run.tokens[rows.start - start] - ends[run.document]
                yield Span(rows, position, firsts[run.document])


def _gathered(x: Tensor, group: Any) -> Tensor:
    if get_pg_size(group) == 1:
        return x
    return tensor_parallel.gather_from_sequence_parallel_region(x.contiguous(), group=group)
