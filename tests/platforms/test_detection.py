"""Choosing the platform. An Ascend host never falls back to the CPU by itself."""

import pytest
import torch

from mindspeed_adapter import platforms
from mindspeed_adapter.errors import AdapterError
from tests.support.python import run_python, write_files

choose = platforms.current.__wrapped__


@pytest.fixture(autouse=True)
def undecided(monkeypatch, tmp_path):
    platforms.current()
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(platforms, "DEVICE_FILES", str(tmp_path / "davinci[0-9]*"))


def test_cuda_comes_before_the_cpu(monkeypatch):
    assert choose().backend == "gloo"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (choose().name, choose().backend, choose().runtime) == ("cuda", "nccl", torch.cuda)


def test_a_device_file_without_torch_npu_is_an_error(tmp_path):
    (tmp_path / "davinci3").touch()
    with pytest.raises(AdapterError, match=r"davinci3 exists.*No module named 'torch_npu'"):
        choose()


@pytest.mark.parametrize(
    ("environ", "cause"),
    [
        ({platforms.VARIABLE: "gpu"}, "npu, cuda or cpu"),
        ({platforms.VARIABLE: "cuda"}, "no CUDA device"),
        ({"ASCEND_RT_VISIBLE_DEVICES": ""}, "hides every NPU"),
        ({"PYTORCH_NPU_ALLOC_CONF": "a", "PYTORCH_ALLOC_CONF": "b"}, "Unset one"),
        ({"TASK_QUEUE_ENABLE": "3"}, "TASK_QUEUE_ENABLE must be"),
        ({"HCCL_EVENT_TIMEOUT": "100", "HCCL_EXEC_TIMEOUT": "100"}, "must exceed"),
    ],
)
def test_a_bad_environment_is_named(monkeypatch, environ, cause):
    monkeypatch.setattr("os.environ", {platforms.VARIABLE: " NPU"} | environ)
    with pytest.raises(AdapterError, match=cause):
        choose()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libhccl.so: cannot open')", "does not load: libhccl.so: cannot open"),
        ("class npu: is_available = staticmethod(bool)", "sees no device"),
    ],
)
@pytest.mark.ci
def test_a_broken_torch_npu_ends_the_launch(monkeypatch, tmp_path, source, cause):
    monkeypatch.undo()
    path = [write_files(tmp_path, {"torch_npu/__init__.py": source})]
    env = {platforms.VARIABLE: None}
    done = run_python("-m", "mindspeed_adapter.pretrain_gpt", path=path, env=env, check=False)
    assert done.returncode == 1
    assert cause in done.stderr and f"{platforms.VARIABLE}=cpu" in done.stderr


def test_on_cuda_torch_is_left_alone(monkeypatch):
    monkeypatch.undo()
    code = """
import torch
torch.cuda.is_available = lambda: True
import mindspeed_adapter
from mindspeed_adapter.patching.registry import PATCHES
print(mindspeed_adapter.platforms.current().name, *(p.target for p in PATCHES if p.applied))
"""
    printed = run_python("-c", code, env={platforms.VARIABLE: None}).stdout.split()
    assert printed[0] == "cuda" and not [name for name in printed if name.startswith("torch")]


def test_torch_npu_may_be_what_imports_torch(monkeypatch, tmp_path):
    monkeypatch.undo()
    source = """
        import types, torch
        npu = torch.npu = types.SimpleNamespace(Stream=int, Event=int, device=int)
        npu.is_available, npu.device_count = lambda: True, lambda: 8
    """
    path = [write_files(tmp_path, {"torch_npu/__init__.py": source})]
    code = "import mindspeed_adapter, torch_npu, torch; print(torch.cuda.device_count())"
    assert run_python("-c", code, path=path, env={platforms.VARIABLE: None}).stdout == "8\n"
