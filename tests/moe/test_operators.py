"""The experts' operators on awkward input: portable, through the NPU lane, and on a fake NPU."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mindspeed_adapter.diagnostics.experts import plain_product
from mindspeed_adapter.ops.grouped_matmul import GroupedMatmul, Groups, grouped_matmul
from mindspeed_adapter.ops.permute import permute, permute_scalars, unpermute
from tests.support.npu import Worker, calls, count_operators, enter_lane, fake_npu
from tests.support.npu import load_pretend_device as pretend
from tests.support.ranks import run_ranks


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

    leaves, totals = [each.clone().requires_grad_() for each in weights], weights.float()
    for leaf, total in zip(leaves, totals, strict=True):
        leaf.main_grad = total
    out = GroupedMatmul(leaves, Groups(sizes, torch.tensor(sizes)), accumulate)(x.requires_grad_())
    out.backward(grad.t())
    returned, added = torch.stack([leaf.grad for leaf in leaves]), totals - weights
    assert torch.equal(out, wanted)
    assert torch.equal(x.grad, inputs[0].grad)
    assert torch.equal(added if accumulate else returned, inputs[1].grad)
    assert not (returned if accumulate else added).any()


@given(st.integers(0, 6), st.integers(1, 3), st.integers(0, 5))
def permutations(tokens, top_k, limit):
    """Keys from `limit` on are dropped, which may be none or all of them."""
    x, keys = torch.randn(tokens, 4, requires_grad=True), torch.randint(5, (tokens, top_k))
    is_kept = keys < limit
    count = int(is_kept.sum())
    rows, places = permute(x, keys, count)
    assert torch.equal(rows[places[is_kept]], x[is_kept.nonzero()[:, 0]])
    in_order = permute_scalars(keys, places, count)
    assert torch.equal(in_order, keys[is_kept].sort().values)
    out, factors = unpermute(rows * in_order[:, None], places), (keys * is_kept).sum(1)[:, None]
    out.backward(grad := torch.randn_like(x))
    torch.testing.assert_close((out, x.grad), (x * factors, grad * factors))


def properties(in_lane):
    if in_lane:
        enter_lane()
    products()
    permutations()
    return len(calls)


@pytest.mark.parametrize(("in_lane", "kernels"), [(False, 0), (True, 4)])
def test_they_match_their_formulas(in_lane, kernels):
    assert run_ranks(1, properties, in_lane).results == [kernels]


def on_fake_tensors():
    """torch_npu's own shape functions accept these calls, and nothing is read back."""
    with fake_npu(), count_operators() as counts:
        like = {"device": "npu", "dtype": torch.bfloat16, "requires_grad": True}
        x, weights = torch.empty(6, 8, **like), [torch.empty(4, 8, **like) for _ in range(3)]
        keys = torch.empty(6, 2, dtype=torch.int32, device="npu")
        groups = Groups([5, 0, 7], torch.empty(3, dtype=torch.int64, device="npu"))
        rows, places = permute(x, keys, 12)
        out = unpermute(grouped_matmul(rows, weights, groups), places)
        gradients = torch.autograd.grad(out.sum(), [x, *weights])
    assert [each.shape for each in (out, *gradients)] == [(6, 4), (6, 8), *[(4, 8)] * 3]
    return {name: count for name, count in counts.items() if name.startswith("npu.")}


def test_the_real_shape_functions_agree():
    with Worker(pretend) as worker:
        assert sorted(worker(on_fake_tensors).values()) == [2, 2, 3]
