"""Whole jobs on the lane: no refusal, no slow path, no unordered access, and the CPU's losses."""

import pytest
import torch

from tests.hf.models import RUN, save_model
from tests.npu import jobs
from tests.npu.jobs import COMMON, JOBS, assert_as_on_the_cpu, figures, train
from tests.planner.runs import plans
from tests.support.npu import run_on_npu
from tests.support.training import words


@pytest.mark.parametrize(
    ("name", "chip"),
    [  # The jobs take the chips in turn, and the other half is slow.
        pytest.param(name, chip, marks=[pytest.mark.slow] * ((row + column) % 2))
        for row, name in enumerate(JOBS)
        for column, chip in enumerate(("A2", "A5"))
    ],
)
def test_it_trains_as_on_the_cpu(name, chip, data_flags):
    ranks, flags = JOBS[name]
    assert_as_on_the_cpu(ranks, lambda _: words(COMMON, data_flags, flags), [chip])


@pytest.mark.releases
def test_each_bucket_is_gathered_before_its_use_and_reduced_after_it(data_flags):
    """Megatron would give the shared expert a stream of its own, and on 0.19 DDP's hooks too."""
    shared = "--moe-shared-expert-overlap --shared-expert-gate --no-moe-permute-fusion"
    flags = words(COMMON, data_flags, jobs.DEEPSEEK, "--bf16", jobs.EP2, jobs.SHARDED, shared)
    lane = assert_as_on_the_cpu(2, lambda _: words(flags, "--ddp-bucket-size 1"), ["A2"])
    assert "--moe-shared-expert-overlap is off" in lane.log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DeepSeek", "Qwen3.5", "GPT-OSS", "DeepSeek-V4", "Mamba"])
def test_each_weight_may_have_a_bucket_of_its_own(name, data_flags):
    """In a larger one, a neighbour's wait would hide a weight that is read without one."""
    ranks, flags = JOBS[name]
    flags = words(COMMON, data_flags, flags, jobs.SHARDED, "--ddp-bucket-size 1")
    assert_as_on_the_cpu(ranks, lambda _: flags, ["A2"])


@pytest.mark.parametrize("chip", ["A2", pytest.param("A5", marks=pytest.mark.slow)])
@pytest.mark.ci
def test_lora_trains_as_on_the_cpu(chip, data_flags, tmp_path):
    lora = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2 --lora-fusion"
    rest = f"--bf16 {jobs.TP2} --use-ascend-coc {jobs.CHEAP} --tokenizer-type NullTokenizer"
    model = save_model(tmp_path, max_position_embeddings=16)
    flags = words(RUN, data_flags, lora, rest, "--seq-length 16 --train-iters 2 --lr 1e-3")
    assert_as_on_the_cpu(2, lambda _: words(flags, "--hf-model", model), [chip])


def test_one_wrong_gradient_is_seen_however_small():
    right = jobs.Rank([], [], {"weight": torch.ones(9), "A_log": torch.full((2,), 1e-6)})
    wrong = right._replace(gradients=right.gradients | {"A_log": -right.gradients["A_log"]})
    jobs.assert_same_gradients([right], [right])
    with pytest.raises(AssertionError, match="'A_log': 2"):
        jobs.assert_same_gradients([wrong], [right])


@pytest.mark.parametrize(
    "storage",
    [
        "--ckpt-format torch --reuse-fp32-param",
        "--ckpt-format torch --disable-gloo-group",
        "--async-save --swap-optimizer",
    ],
)
@pytest.mark.ci
def test_it_resumes_to_the_same_figures_under_dropout(storage, data_flags, tmp_path):
    flags = words(COMMON, data_flags, jobs.LLAMA, jobs.FULL, storage, "--train-iters 3")
    flags += words(
        "--bf16 --use-distributed-optimizer --hidden-dropout 0.2 --attention-dropout 0.2"
    )
    whole = run_on_npu(2, train, words(flags, "--save-interval 1 --save", tmp_path))
    resumed = run_on_npu(2, train, words(flags, "--ckpt-step 1 --load", tmp_path))
    wanted = {key: value for key, value in figures(whole.log).items() if key[0] > 1}
    assert figures(resumed.log) == wanted and len(wanted) == 4


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, f"{jobs.MOE} {jobs.TP2} {jobs.EP2} --use-distributed-optimizer"),
        (2, JOBS["Llama, PP"].flags),
    ],
    ids=["TP2 x EP2", "virtual stages"],
)
def test_a_plan_has_the_communicators_that_torch_npu_opens(ranks, layout, data_flags, monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "128")
    flags = words(COMMON, data_flags, layout, "--train-iters 1")
    (plan,) = plans((ranks, flags))
    planned = [(len(x["ranks"]), x["buffer"]) for x in plan["stages"][0]["communicators"]]
    opened = run_on_npu(ranks, train, flags).cann[0].communicators
    assert sorted(planned) == sorted(opened)
    assert plan["stages"][0]["memory"]["hccl"] == 2 * 2**20 * sum(size for _, size in opened)
