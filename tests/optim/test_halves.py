"""Splitting an fp32 value and joining it again, against torch's own cast."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_adapter.ops.remainder import join, split_

EDGES = [0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0xFFFE, 0xFFFF]


def patterns(uppers, lowers):
    uppers, lowers = (torch.as_tensor(x, dtype=torch.int32) for x in (uppers, lowers))
    return (uppers[:, None] << 16 | lowers).flatten()


def halves(values):
    weight, lower = (torch.empty_like(values, dtype=x) for x in (torch.bfloat16, torch.int16))
    split_(values.clone(), weight, lower)
    return weight, lower


def check(bits):
    values = bits.view(torch.float32)
    weight, lower = halves(values)
    joined, is_nan = join(weight, lower), values.isnan()
    assert torch.equal(weight.isnan(), is_nan)
    assert torch.equal(joined.isnan(), is_nan)
    assert ((joined.view(torch.int32) == bits) | is_nan).all()
    # The cast takes a tie to the even neighbour. Where that is toward zero, we are one further out.
    went_down = (bits & 0x1FFFF) == 0x8000
    expected = values.bfloat16().view(torch.int16) + went_down
    assert ((weight.view(torch.int16) == expected) | is_nan).all()


def test_every_upper_half_with_each_edge_of_the_lower():
    """Zeros, subnormals, every tie, overflow to infinity, infinities, and NaNs of both signs."""
    check(patterns(torch.arange(-(2**15), 2**15), EDGES))


def test_every_lower_half_at_the_edges_of_the_range():
    positive = [0, 0x007F, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF]
    check(patterns(positive + [upper - 2**15 for upper in positive], torch.arange(2**16)))


@given(st.lists(st.integers(-(2**31), 2**31 - 1), max_size=100))
def test_any_patterns_at_any_length(bits):
    check(torch.tensor(bits, dtype=torch.int32))


@pytest.mark.slow
def test_all_bit_patterns():
    for start in range(-(2**15), 2**15, 4):
        check(patterns(range(start, start + 4), torch.arange(2**16)))


def test_a_lower_half_of_zero_gives_the_weight():
    weight = torch.randn(100).bfloat16()
    assert torch.equal(join(weight, torch.zeros(100, dtype=torch.int16)), weight.float())
