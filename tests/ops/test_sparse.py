"""The delta rule and sparse attention in float64, at sizes that nothing divides."""

from unittest import mock

import pytest
import torch

from mindspeed_adapter.diagnostics import sparse
from mindspeed_adapter.ops import indexer, sparse_attention
from mindspeed_adapter.ops.delta_rule import delta_rule
from tests.ops.test_portable import peak_bytes


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same(found, wanted, inputs):
    grad = torch.randn_like(wanted)
    pairs = ((out, *torch.autograd.grad(out, inputs, grad)) for out in (found, wanted))
    torch.testing.assert_close(*pairs, atol=1e-10, rtol=1e-8)


@pytest.mark.parametrize(("length", "chunk"), [(1, 4), (23, 5), (23, 64), (70, 16)])
def test_the_delta_rule_is_its_recurrence(length, chunk):
    torch.manual_seed(length)
    gates = [
        x.requires_grad_()
        for x in (-3 * torch.rand(length, 2, 6).double(), torch.rand(length, 2, 6).double())
    ]
    inputs = (random(length, 2, 2, 5), random(length, 2, 2, 5), random(length, 2, 6, 3), *gates)
    starts = torch.rand(length) < 0.2
    found = delta_rule(*inputs, chunk=chunk, starts=starts)
    assert_same(found, sparse.recurrence(*inputs, starts), inputs)


@pytest.mark.parametrize("rows", [1, 5, 999])
def test_blocks_change_nothing(rows):
    torch.manual_seed(0)
    q, k, w = random(19, 2, 30, 4), random(19, 2, 4), random(19, 2, 30)
    inputs = (random(19, 2, 3, 7), random(19, 2, 7), random(3))
    with (
        mock.patch.object(indexer, "block_rows", return_value=rows),
        mock.patch.object(sparse_attention, "block_rows", return_value=rows),
    ):
        chosen = indexer.choose_keys(q, k, w, [indexer.Span(range(19), 0, 0)], sparse.TOP_K)
        assert torch.equal(chosen.sort().values, sparse._plain_choice(q, k, w).sort().values)
        given = (*inputs[:2], chosen, 0.3, 5, inputs[2])
        assert_same(sparse_attention.sparse_attention(*given), sparse.plain_sparse(*given), inputs)
        given = (q, k, w, chosen, torch.rand(chosen.shape).double() * (chosen >= 0))
        assert_same(indexer.indexer_loss(*given), sparse._plain_loss(*given), (q, k, w))


def test_memory_is_linear_in_the_length():
    def attend(q, kv, w):
        chosen = indexer.choose_keys(q, kv, w, [indexer.Span(range(len(q)), 0, 0)], 16)
        attention = sparse_attention.attention_by_key(q, kv, chosen, 1)
        loss = indexer.indexer_loss(q, kv, w, chosen, attention)
        return sparse_attention.sparse_attention(q, kv, chosen, 1, 8).sum() + loss.sum()

    def peak(length):
        return peak_bytes(attend, *(torch.randn(length, 1, *x) for x in ((2, 8), (8,), (2,))))

    assert peak(8192) < 4.1 * peak(2048)
