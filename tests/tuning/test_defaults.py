"""A launch with the fewest flags: its length, its validation, its errors and its log."""

import json
import re
import shutil
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from mindspeed_adapter.training.instructions import _in_proportion
from mindspeed_adapter.training.launch import launch
from tests.hf import moe_models
from tests.hf.models import assert_identical, command, tensors
from tests.support.layouts import EP2, PP2
from tests.support.ranks import RankFailed, run_ranks
from tests.support.training import losses, pretrain, run_launcher, torchrun, try_each, words
from tests.tuning.data import alpaca_rows, prepared, write
from tests.tuning.test_training import MAIN, tune


@pytest.fixture
def flags(model, alpaca, tmp_path):
    places = "--hf-model", model, "--data-path", alpaca, "--output-prefix", tmp_path / "P"
    return words(*places, "--seq-length 128 --lr 1e-3")


def validation_losses(log):
    return list(map(float, re.findall(r"validation loss at .*?lm loss value: (\S+)", log)))


@pytest.mark.releases
@pytest.mark.parametrize(
    ("ranks", "layout"), [(2, ""), pytest.param(2, PP2, marks=pytest.mark.slow)]
)
def test_epochs_and_one_pass_over_the_validation_set(ranks, layout, flags, model, tmp_path):
    more = "--split 29,11,0 --global-batch-size 8 --num-train-epochs 1.5 --lr 0 --eval-interval 4"
    log = tune(ranks, flags, more, layout)
    assert list(losses(log)) == [1, 2, 3, 4, 5, 6] and "epoch: 1.66 |" in log
    theirs, total, count = AutoModelForCausalLM.from_pretrained(model), 0, 0
    for ids, labels in (map(torch.tensor, x) for x in prepared(tmp_path / "P")[29:]):
        total += F.cross_entropy(theirs(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        count += int((labels[1:] != -100).sum())
    assert validation_losses(log) == pytest.approx([total.item() / count] * 2, abs=2e-5)


def test_raw_text_is_blended_and_counted_in_any_launcher(model, tmp_path, monkeypatch):
    texts = [{"text": row["output"]} for row in alpaca_rows()[:40]]
    one, two = (write(tmp_path / f"{x}.jsonl", texts[x::2]) for x in range(2))
    given = "--hf-model", model, "--output-prefix", tmp_path / "P", "--data-path 3", one, "1", two
    log = pretrain(1, *given, "--seq-length 64 --lr 0 --num-train-epochs 1 --global-batch-size 4")
    assert 1 <= float(re.findall(r"epoch: (\S+)", log)[-1]) < 1.3 and not validation_losses(log)
    more = "--seq-length 16 --lr 0 --train-iters 2 --split 7,3,0 --eval-interval 1"
    first, *others = validation_losses(pretrain(1, *given, more, "--global-batch-size 7"))
    assert others == pytest.approx([first] * 2, abs=1e-6)


def test_a_blend_of_instructions_repeats_and_loses_nothing(flags, alpaca, tmp_path):
    small, large = _in_proportion([numpy.arange(3), numpy.arange(10, 20)], [1, 2], 0)
    assert (len(small), {*small}, sorted(large)) == (5, {0, 1, 2}, [*range(10, 20)])
    other = write(tmp_path / "other.csv", alpaca_rows()[40:44])
    log = tune(1, flags, "--data-path 1", alpaca, "1", other, "--train-iters 1")
    assert "the train split has 80 samples" in log


def test_all_that_is_missing_is_named_at_once(model, tmp_path):
    cases = {
        "": "(?s)no whole model.*--seq-length.*no data.*no tokenizer.*--lr.*--num-train-epochs",
        "--lora-rank 8 --learning_rate 1": r"Did you mean --lora-r\? Did you mean --lr\?",
        f"--hf-model {model}x": rf"does not exist\. Did you mean {model}\?",
        f"--hf-model {model} --train-iters 1 --num-train-epochs 1": "Give one length",
        f"--hf-model {model} --wandb-project p": "Pass --wandb-exp-name",
        f"--hf-model {model} --stage dpo --simpo-gamma 1": "--simpo-gamma would have no effect",
        f"--hf-model {model} --dpo-beta 1 --hf-save-dir x": "(?s)--enable-mg2hf.*--stage dpo",
    }
    outcomes = run_ranks(1, try_each, [], list(map(words, cases))).results[0]
    for (status, message), wanted in zip(outcomes, cases.values(), strict=True):
        assert status and re.search(wanted, message), message


def test_lora_saves_its_adapters_alone_and_finds_its_base(flags, model, tmp_path):
    lora = "--lora-target-modules q_proj v_proj down_proj --train-iters 2 --save-interval 1"
    log = tune(1, flags, lora, "--save", tmp_path / "ckpt")
    assert "k_proj, q_proj, v_proj are one layer here" in log
    assert b"word_embeddings" not in (tmp_path / "ckpt/iter_0000002/.metadata").read_bytes()
    resumed = tune(1, flags[2:], "--train-iters 2 --ckpt-step 1 --load", tmp_path / "ckpt")
    assert losses(resumed) == {2: losses(log)[2]}


@pytest.mark.ci
def test_three_steps_on_two_ranks_print_50_lines_at_most(flags, tmp_path):
    more = "--train-iters 3 --peak-tflops 0.001 --enable-mg2hf-convert --tensorboard-dir board"
    command_line = "-m mindspeed_adapter.posttrain_gpt", flags, more, "--save ckpt"
    (run,) = torchrun(2, *command_line, folders=[tmp_path])
    assert run.returncode == 0 and len(run.stdout.splitlines()) <= 50, run.stdout
    fields = (
        r"lm loss: .* tokens per second: \d+ \| MFU: [\d.]+% \| epoch: 0.15 \| time left: 0:00:00"
    )
    assert list(losses(run.stdout)) == [1, 2, 3] and re.search(fields, run.stdout)
    assert list(tmp_path.glob("board/events.*"))
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_identical(tensors(tmp_path / "ckpt/mg2hf_iteration3"), tensors(tmp_path / "out"))


def test_the_log_shows_the_balance_of_experts(flags, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "moe", ignore=shutil.ignore_patterns("*.safet*"))
    moe_models.build("qwen3", vocab_size=520).save_pretrained(folder)
    given = words(flags, "--hf-model", folder, "--train-iters 1 --global-batch-size 2")
    logs = [
        run_ranks(n, run_launcher, given + words(x), MAIN, False).log
        for n, x in ((1, ""), (2, EP2))
    ]
    one, two = (float(re.search(r"busiest expert: (\S+)x", log)[1]) for log in logs)
    assert 1 < one == two <= 8 / 3 and "building" not in logs[0]


def test_a_failed_export_fails_the_job_and_keeps_the_checkpoint(flags, tmp_path):
    (tmp_path / "hf/mg2hf_iteration2").mkdir(parents=True)
    (tmp_path / "hf/mg2hf_iteration2/config.json").write_text(json.dumps({}))
    more = "--enable-mg2hf-convert --only-convert-last-checkpoint --hf-save-dir", tmp_path / "hf"
    with pytest.raises(RankFailed, match="Its checkpoint is whole"):
        tune(1, flags, *more, "--train-iters 2 --save-interval 1 --save", tmp_path / "ckpt")
    assert [x.name for x in (tmp_path / "hf").iterdir()] == ["mg2hf_iteration2"]


def test_help_fits_two_screens_and_names_real_flags(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["x", "--help"])
    launch(MAIN)
    short = capsys.readouterr().out
    whole = run_ranks(1, run_launcher, ["--help-all"]).log
    flags = {*re.findall(r"--[a-z][\w-]+", short)} - {"--nproc-per-node", "--help-all"}
    assert len(short.splitlines()) <= 60 and flags <= {*re.findall(r"--[a-z][\w-]+", whole)}
