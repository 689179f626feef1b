"""`compat/`, in fresh interpreters."""

import subprocess
import sys
import sysconfig

import pytest

from tests.peers.environments import ROOT, install_compat
from tests.support.python import run_python, write_files

COMPAT = ROOT / "compat"
SCRIPT = """
import sys
{}
from megatron.core.extensions.transformer_engine import HAVE_TE, TELinear
from mindspeed.megatron_adaptor import repatch
from mindspeed.patch_utils import MindSpeedPatchesManager
print(HAVE_TE, TELinear.__module__, len(MindSpeedPatchesManager.patches_info))
"""


@pytest.mark.ci
@pytest.mark.parametrize(
    "imports",
    [
        "import transformer_engine.pytorch, megatron.core",
        "import megatron.core, transformer_engine.pytorch",
    ],
)
def test_only_frameworks_see_transformer_engine(imports):
    printed = run_python("-c", SCRIPT.format(imports), path=[COMPAT]).stdout.split()
    assert printed == ["False", "mindspeed_adapter.layers.te.linear", "0"]


def test_a_program_without_megatron_gets_no_patches():
    code = "import sys, transformer_engine; print('mindspeed_adapter' in sys.modules)"
    assert run_python("-c", code, path=[COMPAT]).stdout.split() == ["False"]


@pytest.mark.parametrize("name", ["mindspeed", "transformer_engine"])
def test_it_does_not_stand_in_front_of_the_real_one(name, tmp_path):
    write_files(tmp_path, {f"{name}/__init__.py": ""})
    done = run_python("-c", f"import {name}", path=[COMPAT, tmp_path], check=False)
    assert f"would shadow the {name} in {tmp_path}" in done.stderr


@pytest.mark.ci
def test_pip_does_not_write_over_the_real_one(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    real = f"{sysconfig.get_path('purelib', vars={'base': tmp_path})}/mindspeed/__init__.py"
    write_files(tmp_path, {real: "REAL = True"})
    done = install_compat(tmp_path / "bin/python")
    assert "would shadow the mindspeed" in done.stdout + done.stderr
    assert (tmp_path / real).read_text() == "REAL = True"
