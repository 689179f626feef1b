"""The cpu platform serves Megatron, and leaves its neighbours working."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mindspeed_adapter.platforms.cpu_matmul import compute_half_products_in_fp32
from tests.platforms import checks
from tests.support.ranks import run_ranks


def test_cuda_tensors_are_cpu_tensors():
    checks.check_tensors("cpu")
    assert torch.nn.Linear(2, 2).cuda().weight.device.type == "cpu"
    assert torch.ones(2, pin_memory=True).pin_memory().tolist() == [1, 1]


@pytest.mark.parametrize("check", [checks.check_streams, checks.check_rng, checks.check_memory])
def test_the_runtime(check):
    check()


def test_events_tell_the_time():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    time.sleep(0.02)
    end.record()
    assert end.query() and 20 <= start.elapsed_time(end) < 5000


def test_other_libraries_see_no_cuda():
    import megatron.core  # noqa: F401
    from transformers.utils import is_torch_cuda_available

    assert not (torch.cuda.is_available() or is_torch_cuda_available())
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.cuda.device_count() == 0
    assert (torch.ones(1).type(), torch.ones(1).is_cuda) == ("torch.FloatTensor", False)


def plus_ones(x: torch.Tensor):
    return x.to(torch.float64) + torch.ones(2) + torch.zeros_like(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torch_tools_still_know_the_wrapped_functions():
    x = torch.arange(2.0)
    assert torch.jit.script(plus_ones)(x).tolist() == [1, 2]
    assert torch.compile(plus_ones, backend="eager", fullgraph=True)(x).tolist() == [1, 2]
    with torch.device("meta"):
        assert torch.zeros(2).is_meta


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_products_are_fp32_products_rounded_once(dtype):
    compute_half_products_in_fp32()
    a, b, c = torch.randn(3, 40, 40, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert (a @ b).equal((a.float() @ b.float()).to(dtype))
    assert c.addmm(a, b, alpha=2).equal(c.float().addmm(a.float(), b.float(), alpha=2).to(dtype))
    with pytest.raises(RuntimeError, match="dtype"):
        a @ b.float()


def test_no_gradients_have_the_norm_zero():
    from megatron.core.utils import local_multi_tensor_l2_norm

    assert local_multi_tensor_l2_norm(0, None, [[torch.ones(0)]], False)[0].tolist() == [0]


def gloos_options():
    dist.init_process_group("gloo", timeout=timedelta(seconds=77))
    groups = dist.group.WORLD, dist.new_group(timeout=timedelta(seconds=88))
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(RuntimeError, match="absent0"):
        dist.new_group()
    options = [group._get_backend(torch.device("cpu")).options for group in groups]
    return [(each._threads, each._timeout.seconds) for each in options]


def test_a_gloo_group_has_one_thread_and_keeps_its_other_options():
    """Two threads can crash a loop of asynchronous `allgather_into_tensor_coalesced` calls."""
    assert run_ranks(1, gloos_options).results == [[(1, 77), (1, 88)]]
