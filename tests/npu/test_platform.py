"""The `npu` platform on the pretend device: fake tensors show where everything is placed.

No value is computed, and no collective runs. Any `cuda` device, or float64 on `npu`, fails.
"""

import itertools
import os
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mindspeed_adapter import platforms
from mindspeed_adapter.errors import AdapterError
from tests.platforms import checks
from tests.support.npu import count_operators, fake_npu
from tests.support.training import LLAMA, TINY, words

pytestmark = pytest.mark.runs_in("npu_platform")


@contextmanager
def pretend_job(world_size):
    """This process is rank 0 of an HCCL group whose other ranks do not exist."""
    from megatron.training.training import destroy_global_state

    def gather_own(objects, mine, group=None):
        objects[:] = [mine] * len(objects)

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=world_size)
    try:
        with (
            mock.patch.dict(os.environ, WORLD_SIZE=str(world_size)),
            # Pickles cannot travel in fake tensors.
            mock.patch.object(dist, "all_gather_object", gather_own),
            fake_npu(item=lambda tensor: 1, allow_non_fake_inputs=True) as mode,
            # The mode would run collectives on one-element constants for real.
            mock.patch.object(mode, "may_turn_const", lambda tensor: False),
        ):
            yield
    finally:
        destroy_global_state()
        dist.destroy_process_group()


def test_the_npu_is_chosen_and_nccl_means_hccl():
    assert platforms.current() == platforms.Platform("npu", "torch_npu is installed")
    assert os.environ["HCCL_CONNECT_TIMEOUT"] == "600"
    with pretend_job(2):
        assert dist.get_backend() == dist.get_backend(dist.new_group(backend="nccl")) == "hccl"


def test_cuda_calls_reach_the_npu():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert torch.cuda.get_device_name("cuda:0").startswith("Ascend")
    assert torch.cuda.get_device_properties(0).total_memory > 0
    torch.cuda.manual_seed_all(3)
    assert torch.npu.initial_seed() == 3 and len(torch.cuda.get_rng_state()) == 16
    for check in (checks.check_streams, checks.check_rng, checks.check_memory):
        check()
    assert torch.autocast("cuda", dtype=torch.bfloat16).device == "npu"
    with fake_npu():
        checks.check_tensors("npu")


def test_megatron_moves_npu_tensors_to_the_host_and_back():
    from megatron.core.optimizer.optimizer import MegatronOptimizer
    from megatron.core.transformer.moe.moe_utils import maybe_move_tensor_to_cpu

    with fake_npu():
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
    from mindspeed_adapter.patches.ascend import make_hccl_deterministic

    with mock.patch.dict(os.environ):
        make_hccl_deterministic(mock.Mock(deterministic_mode=True))
        assert os.environ["HCCL_DETERMINISTIC"] == "true"


def test_float64_routing_is_refused():
    from megatron.core.transformer import TransformerConfig

    with pytest.raises(AdapterError, match="--moe-router-dtype fp64"):
        TransformerConfig(num_layers=1, num_attention_heads=1, moe_router_dtype="fp64")


def test_the_signal_handler_uses_the_npu():
    from megatron.training.dist_signal_handler import get_device

    with pretend_job(1):
        assert (get_device(), get_device(0)) == (torch.device("npu"), torch.device("npu:0"))


def batches():
    tokens = torch.zeros(2, 16, dtype=torch.long)
    batch = {"tokens": tokens, "labels": tokens, "position_ids": tokens}
    return itertools.repeat(batch | {"loss_mask": torch.ones(2, 16)})


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [
        (1, "--fp16 --attention-dropout 0.1 --hidden-dropout 0.1 --log-params-norm"),
        (
            4,
            "--bf16 --tensor-model-parallel-size 2 --sequence-parallel --use-distributed-optimizer "
            "--overlap-grad-reduce --overlap-param-gather --loss-chunk-size 8 "
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
        ),
        (1, "--bf16 --hybrid-layer-pattern M*- --mamba-head-dim 8 --mamba-chunk-size 6"),
    ],
    ids=["fp16 with dropout", "bf16, TP2 x DP2", "a Mamba hybrid"],
)
def test_megatrons_whole_loop_runs_on_the_npu(world_size, flags):
    from megatron.core.optimizer.optimizer import MixedPrecisionOptimizer
    from megatron.training.arguments import parse_and_validate_args

    from mindspeed_adapter.training import gpt

    data = "--tokenizer-type NullTokenizer --vocab-size 100 --dataloader-type external"
    # These read values, which are made up here.
    unchecked = "--rerun-mode disabled --no-check-for-nan-in-loss-and-grad"
    rest = "--eval-iters 1 --train-iters 2 --disable-gloo-process-groups"
    sys.argv = ["pretend", *words(TINY, LLAMA, data, unchecked, rest, flags)]
    unscale = MixedPrecisionOptimizer._unscale_main_grads_and_check_for_nan
    with (
        pretend_job(world_size),
        mock.patch.object(
            MixedPrecisionOptimizer, unscale.__name__, lambda self: unscale(self) and False
        ),
        count_operators() as counts,
    ):
        gpt.train(parse_and_validate_args(), lambda sizes: [batches() for _ in sizes])
    for kernel in ("rms_norm", "swiglu", "rotary_mul", "fusion_attention", "cross_entropy_loss"):
        assert counts[f"npu.npu_{kernel}"] > 0
    assert counts["npu.npu_fusion_attention_grad"] > 0 and counts["aten._fused_adamw_"] == 4
