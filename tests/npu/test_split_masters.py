"""Split masters on the lane: a step stays on the device, and is the ordinary one to the bit."""

import pytest
import torch

from mindspeed_adapter.optim.adam import FusedAdam
from mindspeed_adapter.optim.remainders import SplitMainParam, free_storage
from tests.support.npu import logged


@pytest.mark.npu
def test_a_step_stays_on_the_device_and_never_falls_back():
    weight = torch.randn(50, 50, dtype=torch.bfloat16, device="npu")
    ordinary, master, split = (
        weight.float(),
        weight.float(),
        SplitMainParam(weight, slice(None), 1024),
    )
    free_storage(master, split)
    master.grad = ordinary.grad = torch.randn(50, 50, device="npu")
    with logged() as log:
        FusedAdam([master, ordinary]).step()
    assert log.operators["aten.bitwise_and_"] and not log.waits and not log.slow_paths
    assert split.remainder.device.type == split.piece_norms().device.type == "npu"
    assert torch.equal(split.to_host().flatten(), ordinary.cpu().flatten())
