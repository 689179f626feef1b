"""The collectives that training uses, each against the result that this rank can work out."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_adapter.diagnostics import formulas
from mindspeed_adapter.diagnostics.context import context_composites
from mindspeed_adapter.parallel.float64 import all_reduce_float64
from mindspeed_adapter.parallel.overlapped_linear import Link, column_product, row_product
from mindspeed_adapter.parallel.vocab_loss import cross_entropy
from mindspeed_adapter.platforms.devices import default_device


def exchanges(dtype: torch.dtype) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each collective's name, its result, and the result that it should have."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), default_device()
    # [rank, part, 64] of 0 and 1, so that sums are exact in bf16 on up to 256 ranks.
    every = torch.randint(2, (size, size, 64), generator=torch.Generator().manual_seed(0)).to(dtype)

    def mine() -> Tensor:
        return every[rank].to(device, copy=True)

    for op, wanted in ((dist.ReduceOp.SUM, every.sum(0)), (dist.ReduceOp.MAX, every.amax(0))):
        dist.all_reduce(found := mine(), op)
        yield f"all_reduce {op.name}", found, wanted
    dist.broadcast(found := mine(), size - 1)
    yield "broadcast", found, every[-1]
    dist.all_gather_into_tensor(found := mine().repeat(size, 1), mine())
    yield "all_gather", found, every.flatten(0, 1)
    dist.reduce_scatter_tensor(found := mine()[0], mine().flatten())
    yield "reduce_scatter", found, every.sum(0)[rank]

    # Rank r sends (r + d) % 3 rows to rank d: uneven, and sometimes none.
    counts = [(rank + other) % 3 for other in range(size)]
    repeats = torch.tensor(counts)
    wanted = every[:, rank].repeat_interleave(repeats, 0)
    sent = every[rank].repeat_interleave(repeats, 0).to(device)
    dist.all_to_all_single(found := torch.zeros_like(sent), sent, counts, counts)
    yield "all_to_all, uneven", found, wanted

    if size > 1:
        found = torch.zeros_like(mine())
        send = dist.P2POp(dist.isend, mine(), (rank + 1) % size)
        for work in dist.batch_isend_irecv(
            [send, dist.P2POp(dist.irecv, found, (rank - 1) % size)]
        ):
            work.wait()
        yield "send and receive", found, every[rank - 1]


def composites() -> Iterator[tuple[str, Tensor, Tensor, float]]:
    """What the adapter builds from collectives. Yields a tolerance as well."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), default_device()
    clock = torch.tensor([1.8e9 + 0.001 * (rank + 1)], dtype=torch.float64)
    all_reduce_float64(clock, dist.ReduceOp.MIN)
    yield "float64 all_reduce", clock, torch.tensor([1.8e9 + 0.001], dtype=torch.float64), 0

    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(33, 50 * size, generator=generator).requires_grad_()
    labels = torch.randint(50 * size, (33,), generator=generator)
    part = logits.detach().chunk(size, 1)[rank].contiguous().to(device).requires_grad_()
    loss = cross_entropy(part, labels.to(device), dist.group.WORLD)
    wanted = formulas.cross_entropy(logits, labels)
    yield "vocabulary-parallel loss", loss.detach(), wanted.detach(), 1e-4
    (found,), (whole,) = (
        torch.autograd.grad(loss.sum(), part),
        torch.autograd.grad(wanted.sum(), logits),
    )
    yield "vocabulary-parallel gradient", found, whole.chunk(size, 1)[rank], 1e-4

    # Zeros and ones, so that every sum is exact in bf16.
    x, weight = (
        torch.rand(shape, generator=generator) < 0.1 for shape in ((8 * size, 256), (8, 256))
    )
    x, weight, world = x.bfloat16(), weight.bfloat16(), dist.group.WORLD
    assert world is not None
    link = Link(world, True, 4, fused=True)
    if size > 1:
        (found,) = column_product(x.chunk(size)[rank].to(device), weight.to(device), link)
        yield "MC2 all-gather", found, (whole := x.float() @ weight.float().t()), 0
        found = row_product(x.to(device), weight.to(device) * (rank < 2), link)
        yield "MC2 reduce-scatter", found, 2 * whole.chunk(size)[rank], 0


def check_collectives() -> Iterator[dict[str, str]]:
    """One row for each collective and dtype, on this rank."""
    dtypes = (torch.float32, torch.bfloat16, torch.int64)
    exact = [(*exchange, 0.0) for dtype in dtypes for exchange in exchanges(dtype)]
    for name, found, wanted, limit in [*exact, *composites(), *context_composites()]:
        error = (found.cpu().double() - wanted).abs().max().item() if found.numel() else 0.0
        yield {
            "check": name,
            "dtype": str(found.dtype).removeprefix("torch."),
            "error": f"{error:.1e}",
            "limit": f"{limit:.0e}",
            "result": "ok" if error <= limit else "MISMATCH",
        }
