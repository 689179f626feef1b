"""RL against SGLang's unmodified server. `tests/rl` has its contract, and its recovery."""

import sys
from argparse import Namespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.tiny_glm import glm, write_task
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl.engine import sglang
from tests.peers.environments import python_of
from tests.rl.jobs import on_sglang, train_rl, with_reward
from tests.rl.test_contract import SETTINGS
from tests.support.ranks import RankFailed
from tests.support.recipes import launches
from tests.support.rl import logged, rl_flags

pytestmark = pytest.mark.across
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREE = "--fp32 --num-rollout 3 --update-weight-mode delta --rollout-temperature 0.8"
OLDER = """
    --sglang-cuda-graph-bs 1 2 --sglang-cuda-graph-max-bs 8 --sglang-enable-deepep-moe
    --sglang-mamba-scheduler-strategy extra_buffer --sglang-attention-backend nsa
    --sglang-nsa-prefill-backend flashmla_sparse --sglang-nsa-decode-backend flashmla_kv
    --sglang-disable-cuda-graph --sglang-enable-flashinfer-allreduce-fusion --sglang-show-time-cost
    --sglang-disable-fast-image-processor --sglang-pp-size 2
"""


def smol(folder):
    """In fp32, since updates travel in the checkpoint's dtype."""
    AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (glm, "--colocate --use-rollout-routing-replay --rollout-top-p 0.8 --use-tis"),
        slow(glm, "--rollout-top-k 5"),
        slow(smol, "--lr 2e-5"),
        slow(smol, "--lr 2e-5 --colocate"),
    ],
)
def test_the_engine_scores_as_the_trainer_after_each_sync(make, flags, tmp_path, monkeypatch):
    model = make(tmp_path / "model")
    write_task(tmp_path / "task.jsonl")
    more = (with_reward(tmp_path, monkeypatch), on_sglang(monkeypatch), THREE, flags)
    log = train_rl(rl_flags(model, 1, *more))
    print(logged(log))
    assert [x["engine_gap"] < 1e-4 and x["grad_norm"] > 0 for x in logged(log).values()] == [
        True
    ] * 3
    assert all(x["density"] > 0.5 for x in logged(log, "sync").values())
    assert "Sending all weights" not in log and "Restarting" not in log


def checked(words, python, platform):
    settings = {"sglang": sglang.split_options(words)[1], "rollout_num_gpus_per_engine": 32}
    return sglang.checked(Namespace(**SETTINGS | settings, sglang_python=str(python)), platform)


def test_its_parser_takes_the_recipes_flags_and_slimes_older_ones():
    (launch,) = launches(
        "glm-rl.sh", dict.fromkeys(("HF_DIR", "TORCH_DIST_DIR", "PROMPTS", "EVAL"), "x")
    )
    _, words = checked([*launch.flags, *OLDER.split()], python_of("sglang"), "npu")
    assert {"--attn-dp-size", "--enable-draft-weights-cpu-backup"} <= set(words)
    with pytest.raises(AdapterError, match=r"has no SGLang.*--sglang-python"):
        checked([], sys.executable, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sglang-mem-fraction 0.5", "unrecognized arguments: --sglang-mem-fraction 0.5"),
        ("--sglang-max-total-tokens 16 --rollout-max-response-len 20", "An engine holds 16 tokens"),
    ],
)
def test_what_it_would_refuse_ends_the_job_before_a_rollout(flags, message, tmp_path, monkeypatch):
    write_task(tmp_path / "task.jsonl")
    with pytest.raises(RankFailed, match=message) as caught:
        train_rl(rl_flags(glm(tmp_path / "model"), 1, on_sglang(monkeypatch), flags))
    assert ("loaded the weights" in str(caught.value)) == ("holds" in message)
