"""The pretend device carries fake `npu` tensors, and `fake_npu` rejects misplaced ones."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import DataDependentOutputException

from tests.support.npu import count_operators, fake_npu

npu = torch.ops.npu
pytestmark = pytest.mark.runs_in("pretend_npu")


def test_device_streams_and_memory():
    assert torch.npu.is_available()
    assert (torch.npu.device_count(), torch.npu.current_device()) == (1, 0)
    stream = torch.npu.Stream()
    with torch.npu.stream(stream):
        assert torch.npu.current_stream() == stream != torch.npu.default_stream()
        event = stream.record_event()
    torch.npu.synchronize()
    assert event.query()

    before = torch.npu.memory_allocated()
    block = torch.empty(1024, device="npu")
    assert torch.npu.memory_allocated() >= before + block.nbytes


def test_rng_state_round_trips():
    with fake_npu():
        torch.npu.manual_seed(3)
        state = torch.npu.get_rng_state()
        torch.npu.manual_seed(4)
        torch.npu.set_rng_state(state)
    assert torch.npu.initial_seed() == 3


def test_real_tensors_cannot_compute():
    with pytest.raises(RuntimeError, match="no kernel can run"):
        torch.empty(3, device="npu") + 1


@pytest.mark.parametrize("step", ["foreach", "fused"])
def test_training_step_through_the_operators(step):
    with fake_npu(), count_operators() as counts:
        linear = torch.nn.Linear(8, 16).to("npu", torch.bfloat16)
        x = torch.randn(5, 2, 8, device="npu", dtype=torch.bfloat16)
        table = x[:, :1]
        x, _ = npu.npu_rms_norm(linear(x), linear.bias)
        x = npu.npu_rotary_mul(npu.npu_swiglu(x), table, table)
        npu.npu_fusion_attention(x, x, x, 2, "SBH", scale=0.5)[0].sum().backward()
        torch.nn.utils.clip_grad_norm_(linear.parameters(), 1.0)
        torch.optim.AdamW(linear.parameters(), **{step: True}).step()

    grad = linear.weight.grad
    assert (grad.device.type, grad.shape, grad.dtype) == ("npu", (16, 8), torch.bfloat16)
    assert [count for name, count in counts.items() if name.startswith("npu.")] == [1] * 8
    assert counts["aten._fused_adamw_"] == (step == "fused")


def test_moving_a_module_keeps_its_parameters():
    with fake_npu():
        linear = torch.nn.Linear(8, 8)
        weight = linear.weight
        weight.tensor_model_parallel = True
        linear.npu().bfloat16()
    assert linear.weight is weight
    assert weight.tensor_model_parallel
    assert (weight.device.type, weight.dtype) == ("npu", torch.bfloat16)


def test_float64_fails_on_npu_only():
    with fake_npu():
        x = torch.ones(2, device="npu", requires_grad=True)
        assert x.cpu().double().dtype == torch.float64
        x.register_hook(lambda grad: grad.double().float())
        for misuse in (x.double, lambda: x.cpu().double().npu(), x.sum().backward):
            with pytest.raises(AssertionError, match="float64 tensor on npu"):
                misuse()


def test_cuda_fails():
    with fake_npu():
        with pytest.raises(AssertionError, match="uses the cuda device"):
            torch.ones(2, device="cuda")
        x = torch.ones(2, device="npu")
        # Without a driver, torch objects to these before they reach the dispatcher.
        for misuse in (x.cuda, lambda: x.to("cuda"), lambda: torch.tensor([1], device="cuda")):
            with pytest.raises((AssertionError, RuntimeError), match=r"(?i)cuda|nvidia"):
                misuse()


def test_computed_values_are_unknown_unless_made_up():
    with fake_npu(), pytest.raises(DataDependentOutputException):
        torch.randn(2, device="npu").sum().item()
    with fake_npu(item=lambda tensor: 0.5):
        assert torch.randn(2, device="npu").tolist() == [0.5, 0.5]
        assert torch.tensor(3.0, device="npu").item() == 3


@pytest.mark.parametrize(("backend", "size"), [("hccl", 1), ("hccl", 2), ("cpu:fake,npu:fake", 2)])
def test_collectives_accept_fake_tensors(backend, size):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=size)
    try:
        with fake_npu(), count_operators() as counts:
            shard, whole = torch.ones(2, device="npu"), torch.ones(2 * size, device="npu")
            dist.all_reduce(shard, async_op=True).wait()
            with dist._coalescing_manager(async_ops=True) as gather:
                dist.all_gather_single(whole, shard)
            gather.wait()
            with dist._coalescing_manager():
                dist.reduce_scatter_single(shard, whole)
    finally:
        dist.destroy_process_group()
    assert sum(name.startswith("c10d.") for name in counts) == 3
