"""Every release takes the same steps, and continues from the checkpoints of the others."""

import re
import shutil
from itertools import permutations

import pytest
import torch

from tests.checkpoints.jobs import DROPOUT, train_on_rank
from tests.support import moe
from tests.support.layouts import EP2, GROUPED, OVERLAPS, PP2
from tests.support.releases import NEWEST, run_on_release
from tests.support.training import LLAMA, TINY, losses, words

pytestmark = pytest.mark.across
# The batch grows, so the place in the data cannot be told from the iteration.
COMMON = f"""
    {re.sub("--global-batch-size 4|--train-iters 3", "", TINY)} {DROPOUT} --train-samples 28
    --save-interval 2    --step-batch-size-schedule
"""
JOBS = {
    "experts, in the background": f"{moe.FLAGS} {EP2} {GROUPED} {OVERLAPS} --bf16 --async-save",
    "torch format": f"{LLAMA} {PP2} --use-distributed-optimizer --ckpt-format torch",
    "plain optimizer": f"{LLAMA} --fp16 --loss-scale 8",
    "reshardable": f"{LLAMA} {OVERLAPS} --bf16 --dist-ckpt-optim-fully-reshardable",
}


@pytest.fixture(scope="module", params=JOBS)
def job(request, data_flags, tmp_path_factory):
    """Its flags, and each release's folder and outcome."""
    flags, runs = words(COMMON, ["0:4 64:8"], data_flags, JOBS[request.param]), {}
    for release in NEWEST:
        folder = tmp_path_factory.mktemp("saved")
        runs[release] = (
            folder,
            run_on_release(release, 2, train_on_rank, words(flags, "--save", folder)),
        )
    yield flags, runs
    for folder, _ in runs.values():
        shutil.rmtree(folder)


def test_the_losses_and_weights_are_the_same(job):
    first, *others = (outcome for _, outcome in job[1].values())
    assert list(losses(first.log)) == [1, 2, 3, 4]
    for other in others:
        assert losses(other.log) == losses(first.log)
        torch.testing.assert_close(other.results, first.results, atol=0, rtol=0)


@pytest.mark.parametrize(("saver", "loader"), list(permutations(NEWEST, 2)))
def test_a_checkpoint_resumes_on_another_release(job, saver, loader):
    flags, (folder, whole) = job[0], job[1][saver]
    resumed = run_on_release(loader, 2, train_on_rank, words(flags, "--ckpt-step 2 --load", folder))
    assert losses(resumed.log) == {step: losses(whole.log)[step] for step in (3, 4)}
    torch.testing.assert_close(resumed.results, whole.results, atol=0, rtol=0)


@pytest.mark.parametrize(("saver", "loader"), [(NEWEST[0], NEWEST[-1]), (NEWEST[-1], NEWEST[0])])
def test_and_under_another_data_parallel_size(saver, loader, data_flags, tmp_path):
    """Releases store the random state for each data-parallel rank, or for the first alone."""
    flags = words(TINY, LLAMA, data_flags, "--save-interval 2")
    whole = run_on_release(saver, 2, train_on_rank, words(flags, "--save", tmp_path))
    resumed = run_on_release(
        loader, 1, train_on_rank, words(flags, "--ckpt-step 2 --load", tmp_path)
    )
    assert losses(resumed.log) == pytest.approx({3: losses(whole.log)[3]}, abs=1e-5)
