"""What four ranks measure of the shared attention operator, portable or in the NPU lane."""

import itertools
import random
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist

from mindspeed_adapter.diagnostics.context import (
    context_composites,
    plain_packed_attention,
    shared_and_plain,
)
from mindspeed_adapter.ops.attention_packed import TiledAttention, packed_attention
from mindspeed_adapter.ops.attention_tiles import Options
from mindspeed_adapter.parallel.context import CommType, context_parallel_attention
from mindspeed_adapter.parallel.layout import TokenLayout
from tests.context.traffic import Traffic
from tests.support.device import on_device

SIZE, LENGTH = 4, 48
SCHEMES = {
    "ring": CommType(),
    "all-gather": CommType(gathers=True),
    "Ulysses": CommType(4),
    "hybrid": CommType(2),
}
RAGGED = (1, 7, 16, 17, 17, 43)
SHAPES = {
    "8 heads on 2": {},
    "12 heads on 3": {"heads": 12, "groups": 3},
    "narrow values": {"groups": 8, "value_width": 5},
    "several blocks to a chunk": {"length": 560, "batch": 1, "heads": 4, "window": 150},
    "packed": {"ends": RAGGED},
    "packed, narrow values": {"ends": RAGGED, "value_width": 5},
    "packed, not causal": {"ends": RAGGED, "causal": False},
    "packed, window": {"ends": (3, 30), "window": 8},
    "single tokens": {"ends": range(LENGTH)},
    "not causal": {"causal": False},
    "window of 0": {"window": 0},
    "window of 13": {"window": 13},
    "contiguous": {"is_contiguous": True},
    "contiguous, packed, window": {"is_contiguous": True, "ends": RAGGED, "window": 14},
}


def inputs(length=LENGTH, batch=2, heads=8, groups=2, value_width=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(heads, 8), (groups, 8), (groups, value_width), (heads, value_width)]
    return [torch.randn(length, batch, *each, generator=generator).to(dtype) for each in shapes]


def error(scheme, ends=(), is_contiguous=False, causal=True, window=None, **shape):
    tensors = inputs(**({"batch": 1} if ends else {}) | shape)
    layout = TokenLayout.of(len(tensors[0]), SIZE, ends, is_contiguous)
    pairs = shared_and_plain(layout, scheme, tensors, causal=causal, window=window)
    pairs = [(found.cpu(), wanted) for found, wanted in pairs]
    errors = [(found - wanted).abs().max() / wanted.abs().max().clamp(1) for found, wanted in pairs]
    return torch.stack(errors).max().nan_to_num(torch.inf).item()


def random_error(scheme):
    draw, errors = random.Random(0), []
    for _ in range(6):
        ends = sorted(draw.sample(range(1, LENGTH), draw.randint(1, 6)))
        errors.append(error(scheme, ends, window=draw.choice([None, draw.randrange(LENGTH)])))
    return max(errors)


@on_device
def attend(scheme, tensors, dropout=0.0, ends=()):
    """Forward and backward, on this rank's own tensors. Returns the output, dQ, dK and dV."""
    *qkv, grad = (x.detach().requires_grad_() for x in tensors)
    layout = TokenLayout.of(len(grad) * SIZE, SIZE, ends)
    settings = {"group": dist.group.WORLD, "layout": layout, "cp_comm_type": scheme}
    out = context_parallel_attention(*qkv, options=Options(0.3, dropout), **settings)
    return out.detach(), *torch.autograd.grad(out, qkv, grad)


def summed(x):
    dist.all_reduce(x := x.double().sum())
    return x.item()


def dropout(scheme, ends):
    """Backward must be the derivative of forward under the same masks, along any direction."""
    torch.manual_seed(dist.get_rank())
    tensors = [torch.randn_like(x) for x in inputs(LENGTH // SIZE, 1)]
    directions = [*(torch.randn_like(x) for x in tensors[:3]), 0]

    def run(step):
        torch.manual_seed(0)
        moved = [x + step * way for x, way in zip(tensors, directions, strict=True)]
        return attend(scheme, moved, 0.3, ends)

    out, *grads = run(0)
    again = attend(scheme, tensors, 0.3, ends)[0]
    slope = summed((run(0.005)[0] - run(-0.005)[0]) * tensors[3]) / 0.01
    claimed = sum(summed(grad * way) for grad, way in zip(grads, directions, strict=False))
    return {"slope": slope, "claimed": claimed, "is_fresh": not out.equal(again)}


def dropped(scheme):
    """Which scores were dropped, [S / CP, N, S]: each key's value is its own unit vector."""
    torch.manual_seed(0)
    mine = TokenLayout.of(LENGTH, SIZE).positions([dist.get_rank()])
    value = torch.eye(LENGTH)[mine, None, None].expand(-1, 1, 4, -1)
    layout, zeros = TokenLayout.of(LENGTH, SIZE), torch.zeros_like(value)
    settings = {
        "group": dist.group.WORLD,
        "layout": layout,
        "cp_comm_type": scheme,
        "causal": False,
    }
    out = on_device(context_parallel_attention)(
        zeros, zeros, value, options=Options(0.3, 0.5), **settings
    )
    return mine, out[:, 0] * LENGTH


def traffic(scheme, **shape):
    with Traffic() as counted:
        attend(scheme, inputs(LENGTH // SIZE, **shape))
    return counted.sent, counted.calls


def cover(scheme):
    """For each transfer, how many attention calls ran between its start and the wait for it."""
    calls, covered = itertools.count(), []

    class Watched:
        def __init__(self, work):
            self.work, self.start = work, clock[0]

        def wait(self):
            covered.append(clock[0] - self.start)
            self.work.wait()

    def watch(owner, name, note):
        real = getattr(owner, name)
        spy = mock.patch.object(owner, name, lambda *args, **kwargs: note(real(*args, **kwargs)))
        stack.enter_context(spy)

    clock = [next(calls)]
    with ExitStack() as stack:
        watch(dist, "batch_isend_irecv", lambda works: [Watched(work) for work in works])
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            watch(dist, name, Watched)
        for name in ("forward", "backward"):
            watch(TiledAttention, name, lambda _: clock.insert(0, next(calls)))
        results = attend(scheme, inputs(LENGTH // SIZE))
    return covered, results


def small_gradients_survive(scheme):
    """In bf16, 256 + 1 + 1 is 256 if each sum is rounded. Returns dV of this rank's first token."""
    query, key, value, grad = (x * 0 for x in inputs(2, 1, 1, 1, dtype=torch.bfloat16))
    grad[0] = 8 * (256, 1, 1, 0)[dist.get_rank()]  # Each query gives each of 8 keys an eighth.
    value.requires_grad_()
    settings = {
        "group": dist.group.WORLD,
        "layout": TokenLayout.of(8, SIZE),
        "cp_comm_type": scheme,
    }
    settings |= {"options": Options(0.3), "causal": False}
    out = on_device(context_parallel_attention)(query, key, value, **settings)
    return torch.autograd.grad(out, value, grad)[0].flatten()[0].item()


def many_documents():
    """More than the NPU kernel takes in one call. Returns the largest error."""
    ends = [*range(2, 2200, 2), 2203]
    *qkv, grad = inputs(2203, 1, 2, 1)
    results = []
    for function in (on_device(packed_attention), plain_packed_attention):
        out = function(*(x.requires_grad_() for x in qkv), ends=ends, scale=0.3)
        results.append([out, *torch.autograd.grad(out, qkv, grad)])
    return max((found - wanted).abs().max().item() for found, wanted in zip(*results, strict=True))


def measure():
    rows = context_composites()
    found = {"selftest": [(x.cpu() - y).abs().max() / limit for _, x, y, limit in rows]}
    if dist.get_rank() == 0:
        found["many documents"] = many_documents()
    for name, scheme in SCHEMES.items():
        found |= {(name, shape): error(scheme, **SHAPES[shape]) for shape in SHAPES}
        found[name, "random documents"] = random_error(scheme)
        found[name, "bf16"] = error(scheme, RAGGED, dtype=torch.bfloat16)
        found[name, "dropout"] = [dropout(scheme, ends) for ends in ((), RAGGED)]
        found[name, "dropped"] = dropped(scheme)
        found[name, "traffic"] = traffic(scheme, value_width=5, dtype=torch.bfloat16)
        if scheme.degree < SIZE:
            serial = CommType(scheme.degree, scheme.gathers, overlap=False)
            found[name, "overlap"] = cover(scheme), cover(serial)
        if scheme.degree == 1:
            found[name, "sums"] = small_gradients_survive(scheme)
    return found
