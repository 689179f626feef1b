"""ms-swift's Megatron SFT, from its own command line."""

import json
import os
import subprocess

import pytest
from peft import PeftModel

from tests.hf import models
from tests.peers.environments import python_of
from tests.peers.losses import load, loss_on
from tests.support.ranks import free_port
from tests.support.training import torchrun, words

pytestmark = [pytest.mark.across, pytest.mark.slow]

JOB = """
    --model_type qwen3 --template qwen3_nothinking --torch_dtype bfloat16 --use_hf true
    --check_model false --micro_batch_size 2 --global_batch_size 4 --train_iters 4 --lr 1e-2
    --max_length 128 --logging_steps 1 --save_steps 2 --dataloader_num_workers 0
    --dataset_num_proc 1 --add_version false --no_save_optim false
    --no_save_rng false
"""


def logged_losses(out):
    rows = map(json.loads, (out / "logging.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


@pytest.fixture
def sft(qwen, chats, offline):
    def run(out, *flags):
        command = [python_of("ms-swift").with_name("megatron"), "sft", "--output_dir", out]
        env = os.environ | offline | {"NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
        flags = words(command, JOB, "--model", qwen, "--dataset", chats, *flags)
        done = subprocess.run(flags, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert done.returncode == 0, done.stdout.decode()[-20000:]
        return logged_losses(out)

    return run


@pytest.mark.parametrize(
    ("tuner", "layout", "saved"),
    [
        ("full", "--tensor_model_parallel_size 2 --sequence_parallel true", "--mcore_model"),
        ("lora", "--context_parallel_size 2", "--mcore_adapter"),
    ],
)
def test_it_trains_resumes_and_exports(sft, qwen, chats, tuner, layout, saved, tmp_path):
    # Merging an adapter for a save, and taking it out again, would round the frozen weights.
    flags = ("--tuner_type", tuner, layout, "--merge_lora false")
    losses = sft(tmp_path / "a", *flags)
    base = load(qwen)
    assert losses[0] == pytest.approx(loss_on(base, chats), abs=0.01)
    assert losses[3] < losses[0] - 0.3

    middle, last = (tmp_path / "a" / f"checkpoint-{step}" for step in (2, 4))
    exported = PeftModel.from_pretrained(base, middle) if tuner == "lora" else load(middle)
    assert losses[2] == pytest.approx(loss_on(exported, chats), abs=0.01)

    assert sft(tmp_path / "b", *flags, "--finetune false", saved, middle) == losses[2:]
    models.assert_identical(models.tensors(tmp_path / "b" / last.name), models.tensors(last))


def test_its_npu_branch_takes_a_step(qwen, chats, offline, tmp_path):
    lane = "-m tests.support.npu --without-adapter swift.cli._megatron.sft --tuner_type lora"
    flags = ("--model", qwen, "--dataset", chats, "--output_dir", tmp_path, "--train_iters 2")
    split = "--tensor_model_parallel_size 2 --sequence_parallel true"
    (done,) = torchrun(2, lane, JOB, split, *flags, env=offline, python=python_of("ms-swift"))
    assert done.returncode == 0, done.stdout[-20000:]
    base = load(qwen)
    first, second = logged_losses(tmp_path)
    assert first == pytest.approx(loss_on(base, chats), abs=0.01)
    assert second < first
    assert "slow paths: []" in done.stdout
