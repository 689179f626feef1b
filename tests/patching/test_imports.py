"""Importing the adapter and Megatron, in fresh interpreters."""

import json
import shutil
from pathlib import Path

import pytest

from mindspeed_adapter.patches.releases import megatron_folder
from tests.support.python import fake_megatron, run_python, write_files

SCRIPT = Path(__file__).with_name("core_script.py")


def test_the_import_is_cheap():
    code = "import sys, mindspeed_adapter; print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in run_python("-c", code).stdout.split()}
    assert not loaded & {"torch", "megatron", "transformers", "numpy"}


@pytest.mark.ci
def test_every_order_and_a_spawned_worker_give_the_same_model():
    adapter_first = run_python(SCRIPT, "adapter")
    assert "not installed" not in adapter_first.stderr
    (first,) = json.loads(adapter_first.stdout)
    assert json.loads(run_python(SCRIPT, "megatron", "spawn").stdout) == [first, first]
    assert {"TEDotProductAttention", "TELayerNormColumnParallelLinear"} <= set(first["classes"])
    assert (first["copied name"], first["compiled"]) == ("Patched", False)
    assert first["loss"] == pytest.approx(4.16, abs=0.2)  # ln 64


@pytest.mark.releases
@pytest.mark.ci
def test_a_bare_checkout_with_no_triton_and_a_broken_transformer_engine(tmp_path):
    shutil.copytree(megatron_folder(), tmp_path / "megatron")
    broken = "raise OSError('libcudart.so.13: cannot open shared object file')"
    write_files(tmp_path, {"transformer_engine/__init__.py": broken, "apex/__init__.py": broken})
    code = """
import sys
sys.modules["triton"] = None
import mindspeed_adapter.training.gpt, megatron.core, pytest
from megatron.core.transformer.moe import paged_stash
with pytest.raises(Exception, match="needs Triton"):
    paged_stash.paged_stash_copy_kernel()
print(megatron.core.__file__, sys.modules["transformer_engine"], sys.modules["triton"])
"""
    printed = run_python("-c", code, path=[tmp_path]).stdout.split()
    assert printed == [str(tmp_path / "megatron/core/__init__.py"), "None", "None"]


def test_a_transformer_engine_that_is_loaded_already_is_named(tmp_path):
    write_files(tmp_path, {"transformer_engine/__init__.py": ""})
    code = "import transformer_engine, mindspeed_adapter, megatron.core"
    done = run_python("-c", code, path=[tmp_path], check=False)
    assert "pip uninstall transformer_engine" in done.stderr.splitlines()[-1]


def test_an_unsupported_megatron_gets_one_clear_error(tmp_path):
    path = [fake_megatron(tmp_path, minor=12)]
    done = run_python("-m", "mindspeed_adapter.pretrain_gpt", path=path, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert (
        f"supports megatron-core 0.19.x, 0.20.x, 0.21.x, but Python finds 0.12.1 in {tmp_path}"
        in line
    )
