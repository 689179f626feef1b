"""torch_npu's `transfer_to_npu`, which Ascend's scripts import, beside the adapter."""

import pytest

from mindspeed_adapter import platforms
from tests.npu import jobs
from tests.npu.jobs import COMMON, MAIN, train
from tests.support.npu import run_on_npu
from tests.support.python import run_python
from tests.support.ranks import free_port
from tests.support.training import words

LOAD = "from tests.support.npu import load_pretend_device; load_pretend_device()"
TRANSFER = "from torch_npu.contrib import transfer_to_npu"
ADAPTER = "import mindspeed_adapter"
# It has float64 clocks, copies to the host, and `is_cuda` in the dispatcher.
FLAGS = f"{COMMON} {jobs.MOE} --bf16 --use-distributed-optimizer --log-timers-to-tensorboard"
TRAIN = f"""
import torch
assert torch.Tensor.is_cuda is torch.Tensor.is_npu
from mindspeed_adapter.training.launch import launch
launch("{MAIN}")

# A kernel that is chosen only at real sizes would not show in this job.
import importlib, pathlib
from megatron.core import fusions
for path in pathlib.Path(*fusions.__path__).glob("*.py"):
    if all(word in path.read_text() for word in (".is_cuda", "HAVE_TRITON")):
        assert not importlib.import_module(f"megatron.core.fusions.{{path.stem}}").HAVE_TRITON, path
"""


@pytest.fixture(scope="module")
def without(data_flags):
    return run_on_npu(1, train, words(FLAGS, data_flags)).log


@pytest.mark.parametrize(
    ("imports", "variable"),
    [
        pytest.param([TRANSFER, ADAPTER], "0", id="before"),
        pytest.param([ADAPTER, TRANSFER], "0", id="after", marks=pytest.mark.slow),
        pytest.param([ADAPTER], "1", id="by its variable", marks=pytest.mark.slow),
    ],
)
@pytest.mark.ci
def test_a_job_trains_and_saves_as_without_it(imports, variable, without, data_flags, tmp_path):
    env = {"TORCH_TRANSFER_TO_NPU": variable, platforms.VARIABLE: None}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    flags = words(FLAGS, data_flags, "--save-interval 2 --save", tmp_path)
    done = run_python("-c", "\n".join([LOAD, *imports, TRAIN]), *flags, env=env)
    assert jobs.figures(done.stdout) == jobs.figures(without) != {}
    assert (tmp_path / "iter_0000002").is_dir()
