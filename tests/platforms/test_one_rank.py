"""What one device can show. `make test-cuda` runs these on a GPU, whose streams are real."""

import pytest

from tests.optim.launches import assert_same, train_in_turn
from tests.optim.test_placed import OFFLOAD
from tests.support.layouts import CHEAP, FULL, GROUPED
from tests.support.parity import assert_parity
from tests.support.ranks import run_ranks
from tests.support.training import LLAMA, TINY, words
from tests.test_parity import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.across]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("flags", ["", f"{FULL} {CHEAP} --use-distributed-optimizer {OFFLOAD}"])
def test_each_family_matches_transformers(name, flags):
    assert_parity(FAMILIES[name].reference(), 1, FAMILIES[name].flags, flags)


@pytest.mark.parametrize("model", ["", f"--num-experts 4 --moe-router-topk 2 {GROUPED}"])
def test_what_travels_to_the_host_comes_back_the_same(model, data_flags, tmp_path):
    common = words(TINY, LLAMA, data_flags, model, "--num-layers 4 --npu-deterministic")
    common += words("--bf16 --use-distributed-optimizer --hidden-dropout 0.1 --clip-grad 0.1")
    launches = [
        ("--save-interval 1 --save", tmp_path / "plain"),
        ("--swap-attention",),
        ("--swap-attention --recompute-num-layers 2 --recompute-norm",),
        ("--swap-optimizer --save-interval 1 --async-save --save", tmp_path / "swapped"),
        ("--ckpt-step 2 --load", tmp_path / "swapped"),
        ("--swap-optimizer --swap-attention --ckpt-step 1 --load", tmp_path / "plain"),
    ]
    ((plain, *others),) = run_ranks(1, train_in_turn, [words(common, *x) for x in launches]).results
    assert [each.copies > plain.copies for each in others] == [True, True, True, False, True]
    for each in others:
        assert_same(plain.state, each.state)
