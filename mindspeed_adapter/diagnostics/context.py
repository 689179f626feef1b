"""Packed and context-parallel attention, against the plain formula under a whole mask."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_adapter.diagnostics import formulas
from mindspeed_adapter.diagnostics.case import Case
from mindspeed_adapter.ops.attention_packed import packed_attention
from mindspeed_adapter.ops.attention_tiles import Options
from mindspeed_adapter.parallel.context import CommType, context_parallel_attention
from mindspeed_adapter.parallel.layout import TokenLayout
from mindspeed_adapter.platforms.devices import default_device


def plain_packed_attention(
    query: Tensor, key: Tensor, value: Tensor, *, ends: Sequence[int], **options: Any
) -> Tensor:
    documents = torch.bucketize(torch.arange(len(query)), torch.tensor(ends), right=True)
    mask = (documents[:, None] != documents).to(query.device)
    return formulas.attention(query, key, value, mask=mask, **options)


def packed_cases(qkv: list[Tensor]) -> Iterator[Case]:
    """qkv: [S, B, heads, D], of which one sample is used."""
    length = len(qkv[0])
    options = {"ends": sorted({1, length // 3 + 1, length}), "scale": 0.125}
    for name, more in (("packed", {}), ("packed, window", {"window": length // 4})):
        inputs = [x[:, :1] for x in qkv]
        yield Case(
            f"attention, {name}", packed_attention, plain_packed_attention, inputs, options | more
        )


def shared_and_plain(
    layout: TokenLayout, cp_comm_type: CommType, tensors: list[Tensor], **masking: Any
) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's output, dQ, dK and dV, each with the formula's, computed on the host in float64.

    tensors: the whole query, key, value and output gradient. The group is the world.
    """
    mine, scale = layout.positions([dist.get_rank()]), tensors[0].shape[-1] ** -0.5
    settings: dict[str, Any] = {
        "group": dist.group.WORLD,
        "layout": layout,
        "cp_comm_type": cp_comm_type,
    }
    shared = partial(context_parallel_attention, options=Options(scale), **settings, **masking)
    plain = partial(plain_packed_attention, ends=layout.ends, scale=scale, **masking)
    found = _with_gradients(shared, *(x[mine].to(default_device()) for x in tensors))
    wanted = _with_gradients(plain, *(x.double() for x in tensors))
    return zip(found, (x[mine] for x in wanted), strict=True)


def _with_gradients(function: Any, *tensors: Tensor) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, tensors[-1])]


def context_composites() -> Iterator[tuple[str, Tensor, Tensor, float]]:
    """Each algorithm's output and gradients, with a tolerance. One rank has nothing to share."""
    size, generator = dist.get_world_size(), torch.Generator().manual_seed(0)
    if size == 1:
        return
    length, degree = 16 * size, max(n for n in (1, 2, 4, 8) if size % n == 0)
    cp_comm_types = {
        "ring": CommType(),
        "ring, fused update": CommType(fused_update=True),
        "all-gather": CommType(gathers=True),
        "Ulysses": CommType(degree),
    }
    kinds = {"": (2, (), None), ", packed, window": (1, (5, length // 2 + 3), length // 3)}
    for kind, (batch, ends, window) in kinds.items():
        tensors = [torch.randn(length, batch, n, 64, generator=generator) for n in (8, 2, 2, 8)]
        for name, cp_comm_type in cp_comm_types.items():
            layout = TokenLayout.of(length, size, ends)
            pairs = zip(
                *shared_and_plain(layout, cp_comm_type, tensors, window=window), strict=True
            )
            found, wanted = (torch.cat([x.flatten() for x in side]) for side in pairs)
            yield f"{name} attention{kind}", found, wanted, 1e-4
