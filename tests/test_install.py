"""The README's commands, and the package installed away from the checkout."""

import json
import re
import subprocess
import sys
import tempfile

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.python import run_python
from tests.support.training import ROOT, losses, torchrun
from tests.tuning.data import alpaca_rows, chat_model


def test_an_old_python_is_told_what_to_do(tmp_path):
    old = tmp_path / "python"
    old.write_text("#!/bin/sh\nexit 1\n")
    old.chmod(0o755)
    make = ["make", "demo", f"PYTHON={old}", f"VENV={tmp_path / 'venv'}"]
    done = subprocess.run(make, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0 and not (tmp_path / "venv").exists()
    assert "needs Python 3.12" in done.stdout and "make PYTHON=python3.12 demo" in done.stdout


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    printed = run_python(ROOT / "examples/demo.py", cwd=tmp_path).stdout
    first, last = map(float, re.search(r"went from (\S+) to (\S+),", printed).groups())
    assert last < first - 2 and "held-out loss" in printed


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_pretrains_tunes_and_exports(source, tmp_path, corpus):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":  # Built from the source distribution, so that is tested too.
        run_python("-m", "build", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=tmp_path)
    for name in ("py.typed", "patches/lock.json", "specs/llama_spec.py"):
        assert (site / "mindspeed_adapter" / name).is_file()
    assert not {"patches", "specs", "tests", "ci"} & {path.name for path in site.iterdir()}

    env = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import mindspeed_adapter.rl.sync as s; print(s.__file__)"]
    assert str(site) in subprocess.check_output(where, env=env, cwd=tmp_path, text=True)

    def export(*arguments):
        run_python(site / "bin/mindspeed-adapter", "export-hf", *arguments, env=env, cwd=tmp_path)

    def train(launcher, *flags):
        short = "--seq-length 64 --micro-batch-size 2 --train-iters 3 --lr 1e-2 --log-interval 1"
        command = [f"-m mindspeed_adapter.{launcher}", short, "--eval-iters 0 --save-interval 3"]
        (done,) = torchrun(1, *command, *flags, folders=[tmp_path], env=env)
        assert done.returncode == 0 and len(losses(done.stdout)) == 3, done.stdout

    # Each step starts from the one before.
    model, spec = chat_model(tmp_path / "model"), "mindspeed_adapter.specs.llama_spec layer_spec"
    text = ["--data-path", corpus / "text.jsonl", "--output-prefix", "text", "--split", "1,0,0"]
    train("pretrain_gpt", ["--hf-model", model], text, f"--spec {spec} --save pretrained")
    export("pretrained", "base")
    (tmp_path / "alpaca.json").write_text(json.dumps(alpaca_rows()[:20]))
    tuning = "--data-path alpaca.json --split 1,0,0 --lora-target-modules linear_fc1 --save tuned"
    train("posttrain_gpt", "--hf-model base", tuning)
    export("tuned", "merged")
    first, base, merged = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name).model.layers[0].mlp
        for name in ("model", "base", "merged")
    )
    assert not torch.equal(first.down_proj.weight, base.down_proj.weight)
    assert torch.equal(base.down_proj.weight, merged.down_proj.weight)
    assert not torch.equal(base.up_proj.weight, merged.up_proj.weight)


@pytest.mark.slow
@pytest.mark.across
@pytest.mark.timeout(1800)
def test_the_newest_dependencies_train_as_the_pinned_ones(tmp_path):
    """The README's `pip install` has no constraints, so it may take a newer torch than ours."""
    model = chat_model(tmp_path / "model")
    (tmp_path / "alpaca.json").write_text(json.dumps(alpaca_rows()[:20]))
    command = """
        -m mindspeed_adapter.posttrain_gpt --data-path alpaca.json --split 1,0,0 --seq-length 64
        --train-iters 3 --lr 1e-2 --log-interval 1 --use-distributed-optimizer --overlap-grad-reduce
    """

    def train(python):
        flags = ["--hf-model", model]
        (done,) = torchrun(2, command, flags, folders=[tmp_path], python=python)
        assert done.returncode == 0 and len(losses(done.stdout)) == 3, done.stdout
        return losses(done.stdout)

    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its 5 GB.
        run_python("-m", "venv", folder)
        python = f"{folder}/bin/python"
        subprocess.run([python, "-m", "pip", "install", f"git+file://{ROOT}"], check=True)
        assert train(python) == pytest.approx(train(sys.executable), rel=1e-4)
