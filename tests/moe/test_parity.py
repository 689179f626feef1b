"""Qwen3-MoE against transformers on the NPU lane, and a fault that must be seen."""

import pytest

from mindspeed_adapter.patching import wrap
from tests.support import moe
from tests.support.layouts import BOTH, CHEAP, GROUPED, OVERLAP
from tests.support.npu import run_on_npu
from tests.support.parity import assert_parity, errors


@pytest.mark.ci
def test_fp32_through_the_npu_lane():
    flags = f"{BOTH} {OVERLAP} {CHEAP}"
    assert_parity(moe.reference(), 2, flags, run=run_on_npu)


def forget_earlier_micro_batches():
    @wrap("mindspeed_adapter.ops.linear:add_product", reason="A deliberate fault.")
    def overwrite(original, total, *args, **kwargs):
        is_expert = len(args) > 3  # Only experts pass `ends`.
        original(total.zero_() if is_expert else total, *args, **kwargs)


def test_a_wrong_accumulation_is_seen():
    found = errors(moe.reference(), 1, GROUPED, prepare=forget_earlier_micro_batches)
    assert found["gradient"][0] > 0.1
    assert "local_experts" in found["gradient"][1]
