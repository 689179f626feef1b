"""The README's commands, and the package installed away from the checkout."""

import re
import subprocess
import sys

import pytest

from tests.support.python import run_python
from tests.support.training import LLAMA, ROOT, TINY, losses, torchrun


def test_an_old_python_is_told_what_to_do(tmp_path):
    old = tmp_path / "python"
    old.write_text("#!/bin/sh\nexit 1\n")
    old.chmod(0o755)
    make = ["make", "demo", f"PYTHON={old}", f"VENV={tmp_path / 'venv'}"]
    done = subprocess.run(make, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0 and not (tmp_path / "venv").exists()
    assert "needs Python 3.12" in done.stdout and "make PYTHON=python3.12 demo" in done.stdout


@pytest.mark.recipe
def test_the_demo_learns(tmp_path):
    printed = run_python(ROOT / "examples/demo.py", cwd=tmp_path).stdout
    first, last = map(float, re.search(r"went from (\S+) to (\S+),", printed).groups())
    assert last < first - 2 and "held-out loss" in printed


@pytest.mark.recipe
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, tmp_path, data_flags):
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
    where = [sys.executable, "-c", "import mindspeed_adapter.specs as s; print(s.__file__)"]
    assert str(site) in subprocess.check_output(where, env=env, cwd=tmp_path, text=True)
    spec = "--spec mindspeed_adapter.specs.llama_spec layer_spec"
    command = ["-m mindspeed_adapter.pretrain_gpt", TINY, LLAMA, spec, data_flags]
    (done,) = torchrun(1, *command, folders=[tmp_path], env=env)
    assert losses(done.stdout)[3] < losses(done.stdout)[1], done.stdout
