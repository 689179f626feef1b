"""Llama in half precision, and a fault that the comparison with transformers must see."""

import pytest

from mindspeed_adapter.patching import wrap
from tests.support import llama
from tests.support.layouts import CHEAP, OVERLAPS, SP2
from tests.support.parity import assert_parity, errors


@pytest.mark.parametrize(
    ("flags", "bounds"),
    [
        ("--bf16", {"loss": 0.08, "gradient": 0.08}),
        ("--fp16 --initial-loss-scale 1024", {"loss": 0.01, "gradient": 0.015}),
    ],
)
@pytest.mark.parametrize("layout", [f"{SP2} {CHEAP}", OVERLAPS])
def test_half_precision_stays_within_its_bound(flags, bounds, layout):
    """Over all three steps. Weights are left out: rounding them moves them as far as a step."""
    assert_parity(llama.reference(), 2, layout, flags, bounds=bounds)


def forget_to_sum_norm_gradients():
    @wrap("mindspeed_adapter.layers.norm:norm_parameters", reason="A deliberate fault.")
    def unmarked(original, *args):
        weight, bias = original(*args)
        weight.sequence_parallel = False
        return weight, bias


def test_a_wrong_gradient_is_seen():
    found = errors(llama.reference(), 2, SP2, prepare=forget_to_sum_norm_gradients)
    assert found["gradient"][0] > 0.1
    assert "layernorm" in found["gradient"][1]
