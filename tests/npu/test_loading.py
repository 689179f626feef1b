"""Loading torch_npu without a device, in a process of its own."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.npu.inputs import randn
from tests.support.npu import LimitError, load_cpu_kernels, prepare, stubs

npu = torch.ops.npu
in_lane = pytest.mark.runs_in("npu_lane")


@in_lane
def test_torch_still_trains_on_cpu():
    import torch_npu

    assert not torch.npu.is_available()
    (x,) = randn((2, 8))
    start = x.detach().clone()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        checkpoint(torch_npu.npu_swiglu, x, use_reentrant=True).sum().backward()
        dist.all_reduce(x.grad)
        dist.barrier()
    finally:
        dist.destroy_process_group()
    torch.optim.SGD([x], lr=1).step()
    assert_close(x, start - x.grad)


@in_lane
def test_loading_twice_is_refused():
    with pytest.raises(RuntimeError, match="fresh process"):
        load_cpu_kernels()


def swiglu(x):
    return npu.npu_swiglu(x)


def test_results_and_failures_come_back_without_torch_npu(npu_lane):
    x = torch.randn(2, 8)
    assert_close(npu_lane(swiglu, x), F.silu(x[:, :4]) * x[:, 4:])
    with pytest.raises(LimitError, match="even"):
        npu_lane(swiglu, torch.zeros(3))
    with pytest.raises(AssertionError, match="on purpose"):
        npu_lane(fail)
    assert "torch_npu" not in sys.modules


def fail():
    pytest.fail("on purpose")


def test_a_missing_compiler_is_explained_and_needed_only_once(tmp_path, monkeypatch):
    site = prepare()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert prepare() == site
    with pytest.raises(RuntimeError, match=r"Install a C\+\+ compiler"):
        stubs.build(site, tmp_path)
