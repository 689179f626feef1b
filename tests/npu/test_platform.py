"""Code written for CUDA, and Megatron's, on the `npu` platform."""

import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mindspeed_adapter import platforms
from mindspeed_adapter.errors import AdapterError
from tests.platforms import checks

pytestmark = pytest.mark.npu


def test_the_npu_is_chosen_and_nccl_means_hccl():
    assert platforms.current() == platforms.Platform("npu", "torch_npu is installed")
    dist.init_process_group("nccl")
    assert dist.get_backend() == dist.get_backend(dist.new_group(backend="nccl")) == "hccl"


def test_cuda_calls_reach_the_npu():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 8
    assert torch.cuda.get_device_name("cuda:0").startswith("Ascend")
    assert torch.cuda.get_device_properties(0).total_memory > 0
    torch.cuda.manual_seed_all(3)
    assert torch.npu.initial_seed() == 3 and len(torch.cuda.get_rng_state()) == 16
    for check in (checks.check_streams, checks.check_rng, checks.check_memory):
        check()
    assert torch.autocast("cuda", dtype=torch.bfloat16).device == "npu"
    checks.check_tensors("npu")


def test_megatron_moves_npu_tensors_to_the_host_and_back():
    from megatron.core.optimizer.optimizer import MegatronOptimizer
    from megatron.core.transformer.moe.moe_utils import maybe_move_tensor_to_cpu

    tensor = torch.empty(1, device="npu")
    assert maybe_move_tensor_to_cpu(tensor).device.type == "cpu" and not tensor.is_cuda
    state = {"exp_avg": tensor}
    optimizer = mock.Mock(is_stub_optimizer=False)
    optimizer.optimizer = mock.Mock(param_groups=[], state={0: state})
    MegatronOptimizer.offload_to_cpu(optimizer)
    assert state["exp_avg"].device.type == "cpu"
    MegatronOptimizer.restore_from_cpu(optimizer)
    assert state["exp_avg"].device.type == "npu"


def test_megatron_recognises_npu_tensors_for_casting():
    from megatron.core.transformer.module import _BF16_TYPES, _FLOAT_TYPES, _HALF_TYPES

    kinds = {torch.float32: _FLOAT_TYPES, torch.half: _HALF_TYPES, torch.bfloat16: _BF16_TYPES}
    for dtype, other in itertools.product(kinds, repeat=2):
        tensor = torch.empty(1, dtype=dtype, device="npu")
        assert isinstance(tensor, kinds[other]) == (dtype == other)


def test_group_options_are_hccls():
    from megatron.core.parallel_state import get_nccl_options

    settings = {"tp": {"hccl_buffer_size": 64, "is_high_priority_stream": True}}
    assert get_nccl_options("tp", settings).hccl_config == {"hccl_buffer_size": 64}
    assert get_nccl_options("dp", settings) is None
    with pytest.raises(AdapterError, match="max_ctas for group tp"):
        get_nccl_options("tp", {"tp": {"max_ctas": 8}})


def test_deterministic_mode_reaches_hccl():
    from mindspeed_adapter.patches.platform.ascend import make_hccl_deterministic

    with mock.patch.dict(os.environ):
        make_hccl_deterministic(mock.Mock(deterministic_mode=True))
        assert os.environ["HCCL_DETERMINISTIC"] == "true"


def test_float64_routing_is_refused():
    from megatron.core.transformer import TransformerConfig

    with pytest.raises(AdapterError, match="--moe-router-dtype fp64"):
        TransformerConfig(num_layers=1, num_attention_heads=1, moe_router_dtype="fp64")


def test_the_signal_handler_uses_the_npu():
    from megatron.training.dist_signal_handler import get_device

    dist.init_process_group("nccl")
    assert (get_device(), get_device(0)) == (torch.device("npu"), torch.device("npu:0"))
