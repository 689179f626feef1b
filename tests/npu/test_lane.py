"""The lane itself: what it computes, refuses and counts."""

import json
import os
import sys
from argparse import Namespace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import DataDependentOutputException

from mindspeed_adapter.rl.transport import Channel
from tests.support.npu import fake_npu, load_pretend_device, logged, prepare, run_on_npu, stubs
from tests.support.ranks import RankFailed


@pytest.mark.npu
def test_tensors_are_real_and_have_values():
    x = torch.arange(6.0, device="npu").view(2, 3).requires_grad_()
    x.t().square()[x.t() > 2].sum().backward()
    assert type(x.grad) is torch.Tensor and x.grad.is_npu
    assert x.grad.tolist() == [[0, 0, 0], [6, 8, 10]] and "10." in str(x.grad)
    assert torch.empty(3, device="npu").isnan().all()


@pytest.mark.parametrize(("chip", "name"), [("A2", "Ascend910B1"), ("A5", "Ascend950")])
def test_each_chip_names_itself_and_torch_npu_stays_out_of_pytest(chip, name):
    assert run_on_npu(1, device_name, chip=chip).results[0].startswith(name)
    assert "torch_npu" not in sys.modules


def device_name():
    return torch.npu.get_device_name()


@pytest.mark.npu(may_be_slow=True)
def test_torch_npus_own_checks_refuse():
    x = torch.ones(2, device="npu")
    with pytest.raises(RuntimeError, match="expected dtype Float but got dtype Half"):
        torch.addcmul(x, x, x, out=x.half())
    dist.init_process_group("hccl")
    with pytest.raises(RuntimeError, match="Unsupported data type at::kDouble"):
        dist.all_reduce(torch.ones(2, dtype=torch.float64).npu())


@pytest.mark.npu
def test_launches_and_waits_are_counted():
    x, pinned = torch.ones(4, device="npu"), torch.ones(4).pin_memory()
    with logged() as log:
        y = (x * pinned.to("npu", non_blocking=True)).view(2, 2).relu()
    assert (log.launches, log.calls["aclnnMul"], log.waits.total()) == (2, 1, 0)
    with logged() as log:
        y.sum().item(), y.cpu(), y.nonzero(), torch.ones(2).npu(), torch.npu.synchronize()
    assert log.waits.total() == 5, log.waits
    assert f"aten.nonzero.default at {__file__}" in str(log.waits)


SLOW = {
    "host_fallbacks": lambda x: torch.special.bessel_j0(x),
    "compiled": lambda x: (torch.npu.set_compile_mode(jit_compile=True), x.exp()),
    "float64": lambda x: x.sum(dtype=torch.float64),
    "integer_sorts": lambda x: x.bool().argsort(),
}


def slow(kind):
    SLOW[kind](torch.ones(2, 8, device="npu"))


@pytest.mark.parametrize("kind", SLOW)
def test_a_slow_path_is_counted_and_fails_the_run(kind):
    (log,) = run_on_npu(1, slow, kind, may_be_slow=True).cann
    assert getattr(log, kind) == log.slow_paths and log.slow_paths.total() == 1
    with pytest.raises(AssertionError, match="test_lane"):
        run_on_npu(1, slow, kind)


def launch_unseen():
    x = torch.ones(2, device="npu")
    with torch._C._DisableTorchDispatch():
        x.exp()


def test_a_kernel_whose_values_are_not_computed_fails_the_run():
    with pytest.raises(RankFailed, match="Nothing computes aclnnExp"):
        run_on_npu(1, launch_unseen)


def rarer_collectives():
    """`selftest` checks the rest."""
    dist.init_process_group("hccl")
    rank = dist.get_rank()
    mine = torch.tensor([1.0, 2.0], device="npu") + 10 * rank
    dist.reduce(total := mine.clone(), 1)
    dist.all_reduce(mean := mine.clone(), dist.ReduceOp.AVG)
    dist.scatter(part := torch.empty_like(mine), None if rank else [mine, 2 * mine], 0)
    dist.all_to_all_single(swapped := torch.empty_like(mine), mine)
    dist.all_gather(uneven := [mine.new_empty(1), mine.new_empty(2)], mine[: rank + 1])
    dist.gather_object(f"rank {rank}", objects := [None, None] if rank else None, 1)
    return json.dumps([[x.tolist() for x in (total, mean, part, swapped, *uneven)], objects])


def test_collectives_reach_real_peers():
    _, found = run_on_npu(2, rarer_collectives).results
    tensors = [[12, 14], [6, 7], [2, 4], [2, 12], [1], [11, 12]]
    assert json.loads(found) == [tensors, ["rank 0", "rank 1"]]


def broadcast_an_update():
    rank, store = int(os.environ["RANK"]), next(dist.rendezvous("env://"))[0]
    channel = Channel(Namespace(rollout_timeout=900, colocate=False), store, 0, rank, 2)
    if rank == 0:
        return channel.send(b"weights"), channel.send(b"")
    return bytes(channel.receive()), channel.receive(), os.environ["HCCL_EXEC_TIMEOUT"]


def test_rls_weight_channel_runs_over_hccl():
    assert run_on_npu(2, broadcast_an_update).results[1] == (b"weights", None, "870")


@pytest.mark.npu
def test_fake_tensors_take_no_memory_and_refuse_misplaced_ones():
    with fake_npu():
        linear = torch.nn.Linear(2**20, 2**20).npu().bfloat16()
        linear(torch.ones(2, 2**20, device="npu").bfloat16()).sum().backward()
        assert linear.weight.grad.is_npu and torch.npu.memory_allocated() == 0
        with pytest.raises(AssertionError, match="float64 tensor on npu"):
            linear.weight.double()
        with pytest.raises(DataDependentOutputException):
            linear.bias.sum().item()
    with fake_npu(item=lambda tensor: 0.5):
        assert torch.randn(2, device="npu").tolist() == [0.5, 0.5]


@pytest.mark.npu
def test_loading_twice_is_refused():
    with pytest.raises(RuntimeError, match="fresh process"):
        load_pretend_device()


def test_a_missing_compiler_is_explained_and_needed_only_once(tmp_path, monkeypatch):
    site = prepare()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert prepare() == site
    with pytest.raises(RuntimeError, match=r"Install a C\+\+ compiler"):
        stubs.build(site, tmp_path)
