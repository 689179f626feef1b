"""Split masters on the pretend device: placement, and a torch_npu kernel for every operator."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_adapter.optim.adam import FusedAdam
from mindspeed_adapter.optim.masters import SplitMaster, hollow_out
from tests.support.npu import fake_npu


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and func._schema.is_mutable:
            self.names.add(func.name())
        return func(*args, **(kwargs or {}))


@pytest.mark.runs_in("pretend_npu")
def test_a_step_stays_on_the_device_and_never_falls_back():
    with fake_npu():
        weight = torch.zeros(50, 50, dtype=torch.bfloat16, device="npu")
        master, split = weight.float(), SplitMaster(weight, slice(None), 1024)
        hollow_out(master, split)
        master.grad = torch.ones(50, 50, device="npu")
        with Recorder() as recorder:
            FusedAdam([master]).step()
        assert split.lower.device.type == split.piece_norms().device.type == "npu"
        assert split.to_host().device.type == "cpu"
    assert "aten::bitwise_and_.Scalar" in recorder.names
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert [name for name in recorder.names if not has_kernel(name, "PrivateUse1")] == []
