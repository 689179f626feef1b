"""Per-token losses and every gradient match one rank, with no flags and no global arguments."""

import pytest

from tests.context.cases import CASES, FAULTS, IN_LANE
from tests.support.parity import FP32


def assert_matches(errors):
    assert all(error <= FP32[kind] for kind, (error, _) in errors.items()), errors


@pytest.mark.parametrize("case", CASES)
def test_portable(portable, case):
    for found in portable:
        assert_matches(found[case][0])


@pytest.mark.parametrize("case", IN_LANE)
def test_npu_lane(lane, case):
    for found in lane:
        errors, kernels = found[case]
        assert_matches(errors)
        assert kernels["npu_fusion_attention"] == kernels["npu_fusion_attention_grad"] >= 2
        assert not found["fallbacks"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_gradient_is_seen(portable, fault):
    assert max(found[fault]["gradient"][0] for found in portable) > 100 * FP32["gradient"]


def test_recomputation_repeats_the_dropout(ranks):
    for found in ranks:
        by_dropout, by_recomputation = found["dropout"]
        assert by_dropout > 1e-3 and by_recomputation < 1e-6
