"""What four ranks measure: models against one rank, and the operator against the formula.

It is one file, so that a parallel run of the suite starts those ranks once.
"""

from itertools import combinations

import pytest
import torch

from tests.context.cases import CASES, FAULTS, FURTHER, IN_LANE, ON_EVERY_RELEASE
from tests.context.operator_checks import LENGTH, SCHEMES, SHAPES, SIZE
from tests.context.traffic import minimum
from tests.support.parity import FP32

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def tiered(case, is_on_every_release=False):
    marks = [pytest.mark.slow] * (case in FURTHER) + [pytest.mark.releases] * is_on_every_release
    return pytest.param(case, marks=marks)


def assert_matches(errors):
    assert all(error <= FP32[kind] for kind, (error, _) in errors.items()), errors


@pytest.mark.parametrize("case", [tiered(case, case in ON_EVERY_RELEASE) for case in CASES])
def test_portable(portable, case):
    for found in portable:
        assert_matches(found[case][0])


@pytest.mark.parametrize("case", list(map(tiered, IN_LANE)))
@pytest.mark.ci
def test_npu_lane(lane, case):
    for found in lane:
        errors, kernels = found[case]
        assert_matches(errors)
        assert kernels["npu_fusion_attention"] == kernels["npu_fusion_attention_grad"] >= 2
        assert not found["fallbacks"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_gradient_is_seen(portable, fault):
    assert max(found[fault]["gradient"][0] for found in portable) > 100 * FP32["gradient"]


@pytest.mark.ci
def test_recomputation_repeats_the_dropout(ranks):
    for found in ranks:
        by_dropout, by_recomputation = found["dropout"]
        assert by_dropout > 1e-3 and by_recomputation < 1e-6


@each_scheme
def test_output_and_gradients_match_the_formula(ranks, scheme):
    for found in ranks:
        errors = {shape: found[scheme, shape] for shape in [*SHAPES, "random documents"]}
        assert not {shape: error for shape, error in errors.items() if error > 5e-6}
        assert found[scheme, "bf16"] < 2**-6


def test_more_than_a_thousand_documents(ranks):
    assert ranks[0]["many documents"] < 5e-6


def test_selftest_rows_pass(ranks):
    assert all(len(found["selftest"]) == 8 and max(found["selftest"]) < 1 for found in ranks)


@each_scheme
def test_backward_replays_the_dropout_and_the_next_call_does_not(ranks, scheme):
    for found in ranks[0][scheme, "dropout"]:
        assert found["claimed"] == pytest.approx(found["slope"], rel=2e-3)
        assert found["is_fresh"]


@each_scheme
def test_ranks_drop_independently(ranks, scheme):
    weights = torch.empty(LENGTH, 4, LENGTH)
    for found in ranks:
        rows, weights[rows] = found[scheme, "dropped"]
    assert set(weights.round(decimals=3).unique().tolist()) == {0, 2}
    assert weights.mean() == pytest.approx(1, abs=0.05)
    # Ranks differ in their heads or their chunks, and no two such tiles may share a mask.
    tiles = weights.view(8, 6, 4, 8, 6).permute(0, 2, 3, 1, 4).flatten(0, 2).flatten(1) > 1
    assert all(a != b for a, b in combinations(tiles.tolist(), 2))


@each_scheme
def test_bytes_sent_are_the_minimum(ranks, scheme):
    degree = SCHEMES[scheme].degree
    for found in ranks:
        sent, calls = found[scheme, "traffic"]
        assert sent == minimum(SIZE, degree, 2 * LENGTH // SIZE, 8, 2, 8, 5, element=2)
        # Q, K and V in one exchange and the output in another, each way.
        assert calls["alltoall_base_"] == (4 if degree > 1 else 0)


@pytest.mark.parametrize("scheme", ["ring", "hybrid", "all-gather"])
def test_overlap_puts_attention_behind_every_transfer_and_changes_no_bit(ranks, scheme):
    for found in ranks:
        (overlapped, results), (serial, same) = found[scheme, "overlap"]
        assert len(overlapped) == len(serial) > 0
        assert min(overlapped) > 0 and max(serial) == 0
        assert all(map(torch.equal, results, same))


@pytest.mark.parametrize("scheme", ["ring", "all-gather"])
def test_bf16_gradients_are_summed_in_fp32(ranks, scheme):
    assert [found[scheme, "sums"] for found in ranks] == [258] * SIZE
