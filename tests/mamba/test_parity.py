"""Mamba2 against transformers on the NPU lane and in bf16, and a fault that must be seen."""

import pytest
import torch

from mindspeed_adapter.patching import wrap
from tests.support import mamba
from tests.support.layouts import CHEAP, CP2
from tests.support.npu import run_on_npu
from tests.support.parity import assert_parity, errors


@pytest.mark.ci
def test_in_the_npu_lane():
    assert_parity(mamba.reference(2), 2, CP2, CHEAP, run=run_on_npu)


def test_bf16_is_about_as_close_as_transformers_own():
    """The gradient of `dt_bias` is a sum that mostly cancels, so bf16 moves it by over 10%."""
    exact, rounded = mamba.reference(), mamba.reference(dtype=torch.bfloat16)
    steps = zip(exact.gradients, rounded.gradients, strict=True)
    theirs = max((x[n] - y[n]).abs().max() / x[n].abs().max() for x, y in steps for n in x)
    assert_parity(exact, 2, CP2, "--bf16", bounds={"loss": 0.08, "gradient": 1.25 * theirs})


def drop_the_gradient_between_ranks():
    @wrap("mindspeed_adapter.parallel.state_passing:Gathering.wait", reason="A deliberate fault.")
    def detached(original, self):
        found = original(self)
        return found.detach() + 0 * found if found.dim() == 4 and len(found[0, 0]) > 2 else found


def test_a_state_whose_gradient_stays_behind_is_seen():
    found = errors(mamba.reference(), 2, CP2, prepare=drop_the_gradient_between_ranks)
    assert found["gradient"][0] > 0.01
