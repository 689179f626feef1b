"""Attention over a sequence that several ranks share. Every algorithm is a case of one scheme."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.ops.attention import attention
from mindspeed_adapter.ops.attention_packed import packed_attention
from mindspeed_adapter.ops.attention_tiles import Options
from mindspeed_adapter.parallel.layout import TokenLayout
from mindspeed_adapter.parallel.ring import Gather, Ring, ring_attention
from mindspeed_adapter.parallel.ulysses import Ulysses
from mindspeed_adapter.parallel.visibility import chunk_order, visible_tiles


@dataclass(frozen=True)
class CommType:
    """Each `degree` consecutive ranks share out the heads. Between such sets, keys are sent.

    So a degree of 1 is ring attention, or with `gathers` the all-gather, and the group's size is
    Ulysses.
    """

    degree: int = 1
    gathers: bool = False
    overlap: bool = True
    fused_update: bool = False


def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: dist.ProcessGroup | None,
    layout: TokenLayout,
    cp_comm_type: CommType,
    options: Options,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """This rank's rows of the attention within each of the layout's documents.

    query: [S / CP, B, N, D]. key, value: [S / CP, B, G, D or Dv]. Several documents need B = 1.
    """
    if group is None or layout.size == 1:
        return _whole(query, key, value, layout, options, causal, window, sinks)
    ulysses = Ulysses(group, cp_comm_type.degree, layout)
    if cp_comm_type.degree > 1:
        query, key, value = ulysses.split_heads(query, key, value)
        if sinks is not None:
            sinks = sinks.chunk(cp_comm_type.degree)[group.rank() % cp_comm_type.degree]
    with _own_random_numbers(group.rank(), query.device) if options.dropout else nullcontext():
        if cp_comm_type.degree == layout.size:
            out = _whole(query, key, value, layout, options, causal, window, sinks)
        else:
            ring = (Gather if cp_comm_type.gathers else Ring)(
                group, cp_comm_type.degree, cp_comm_type.overlap, cp_comm_type.fused_update
            )
            merged = layout.merged(cp_comm_type.degree)
            plan = visible_tiles(merged, ring.rank, causal, window)
            orders = chunk_order(merged, ring.rank, query.device)
            out = ring_attention(query, key, value, ring, plan, orders, options, sinks)
    return ulysses.join_heads(out) if cp_comm_type.degree > 1 else out


def _whole(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TokenLayout,
    options: Options,
    causal: bool,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    settings: dict[str, Any] = asdict(options) | {"causal": causal, "window": window}
    if len(layout.ends) == 1 and sinks is None:
        return attention(query, key, value, **settings)
    return packed_attention(query, key, value, ends=layout.ends, sinks=sinks, **settings)


@contextmanager
def _own_random_numbers(rank: int, device: torch.device) -> Iterator[None]:
    """Megatron seeds context-parallel ranks alike, so they would all drop the same scores.

    The seed is derived from the generator's state, which recomputation and checkpoints restore,
    and which is read without waiting for the device.
    """
    runtime = platforms.current().runtime
    torch.rand(1, device=device)  # So that the next call finds another state.
    state = runtime.get_rng_state()
    digest = hashlib.blake2b(state.numpy().tobytes(), digest_size=7, salt=rank.to_bytes(4))
    runtime.manual_seed(int.from_bytes(digest.digest()))
    try:
        yield
    finally:
        runtime.set_rng_state(state)
