"""The experts' operators on awkward input: portable, and through the NPU lane."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mindspeed_adapter.diagnostics.experts import plain_product
from mindspeed_adapter.ops.grouped_matmul import GroupedMatmul, Groups, grouped_matmul
from mindspeed_adapter.ops.permute import permute, permute_scalars, unpermute
from tests.ops.properties import seeded
from tests.support.device import on_device, to_device
from tests.support.npu import calls, logged, run_on_npu
from tests.support.ranks import run_ranks


@seeded
@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.booleans())
@example([0, 0, 0], False)
@example([0, 0, 0], True)
@example([1] * 129, False)
def products(sizes, accumulate):
    # Small integers, so that every sum is exact in bf16.
    x, weights, grad = (
        torch.randint(-2, 3, shape).bfloat16()
        for shape in ((sum(sizes), 5), (len(sizes), 3, 5), (3, sum(sizes)))
    )
    inputs = [x.float().requires_grad_(), weights.float().requires_grad_()]
    wanted = plain_product(*inputs, sizes)
    wanted.backward(grad.t().float())

    leaves = [each.clone().requires_grad_() for each in to_device(weights)]
    totals = to_device(weights.float())
    for leaf, total in zip(leaves, totals, strict=True):
        vars(leaf).update({"main_grad": total, "accumulation_kernel": "auto"} if accumulate else {})
    groups = Groups(sizes, to_device(torch.tensor(sizes)))
    out = on_device(GroupedMatmul(leaves, groups))(x.requires_grad_())
    out.backward(grad.t())
    added = totals.cpu() - weights
    assert torch.equal(out, wanted)
    assert torch.equal(x.grad, inputs[0].grad)
    if accumulate:
        assert torch.equal(added, inputs[1].grad) and all(leaf.grad is None for leaf in leaves)
    else:
        assert torch.equal(torch.stack([leaf.grad for leaf in leaves]).cpu(), inputs[1].grad)


@seeded
@given(st.integers(0, 6), st.integers(1, 3), st.integers(0, 5))
def permutations(tokens, top_k, limit):
    """Keys from `limit` on are dropped, which may be none or all of them."""
    x, keys = torch.randn(tokens, 4, requires_grad=True), torch.randint(5, (tokens, top_k))
    is_kept = keys < limit
    count = int(is_kept.sum())
    rows, places = on_device(permute)(x, keys, count)
    assert torch.equal(rows[places[is_kept]], x[is_kept.nonzero()[:, 0]])
    in_order = on_device(permute_scalars)(keys, places, count)
    assert torch.equal(in_order, keys[is_kept].sort().values)
    out = on_device(unpermute)(rows * in_order[:, None], places)
    factors = (keys * is_kept).sum(1)[:, None]
    out.backward(grad := torch.randn_like(x))
    torch.testing.assert_close((out, x.grad), (x * factors, grad * factors))


def properties():
    products()
    permutations()
    return {name for name in calls if "moe" in name or "grouped" in name}


@pytest.mark.parametrize(("run", "kernels"), [(run_ranks, 0), (run_on_npu, 4)])
def test_they_match_their_formulas(run, kernels):
    assert len(run(1, properties).results[0]) == kernels


@pytest.mark.npu
def test_nothing_is_read_back():
    like = {"device": "npu", "dtype": torch.bfloat16, "requires_grad": True}
    x, weights = torch.ones(6, 8, **like), [torch.ones(4, 8, **like) for _ in range(3)]
    keys = torch.tensor([0] * 5 + [2] * 7, dtype=torch.int32, device="npu").view(6, 2)
    groups = Groups([5, 0, 7], torch.tensor([5, 0, 7], device="npu"))
    with logged() as log:
        rows, places = permute(x, keys, 12)
        out = unpermute(grouped_matmul(rows, weights, groups), places)
        torch.autograd.grad(out.sum(), [x, *weights])
    kernels = [count for name, count in log.operators.items() if "moe" in name or "grouped" in name]
    assert sorted(kernels) == [2, 2, 3] and not log.waits, log
