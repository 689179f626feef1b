"""Swapped activations, HCCL's modes and the Ascend profiler, on the lane."""

import argparse
import itertools
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_adapter.platforms.tracing import make_profiler, tracing
from tests.support.training import LLAMA, TINY, run_launcher, words

pytestmark = pytest.mark.npu


class Held(TorchDispatchMode):
    """The live storages that operators have returned, with their devices."""

    def __init__(self):
        super().__init__()
        self.devices = weakref.WeakKeyDictionary()

    def on(self, device):
        return sum(storage.nbytes() for storage, at in self.devices.items() if at == device)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in () if func.is_view else tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.devices[tensor.untyped_storage()] = tensor.device.type
        return result


def held_by_layers(**options):
    """Bytes on the device and the host after four layers' forward."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock

    options |= {"hidden_dropout": 0, "attention_dropout": 0, "normalization": "RMSNorm"}
    config = TransformerConfig(num_layers=4, hidden_size=64, num_attention_heads=2, **options)
    block = TransformerBlock(config, get_gpt_layer_local_spec(normalization="RMSNorm")).npu()
    hidden = torch.zeros(128, 1, 64, device="npu", requires_grad=True)
    with Held() as held:
        loss = block(hidden, None).sum()
        found = held.on("npu"), held.on("cpu")
        loss.backward()
    assert held.on("cpu") == 0 and hidden.grad.device.type == "npu"
    return found


def test_activations_wait_on_the_host():
    from megatron.core import mpu, tensor_parallel

    dist.init_process_group("nccl")
    mpu.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    held_by_layers()  # The first attention makes the kernel's mask, which stays.
    plain, nothing = held_by_layers()
    kept, hosted = held_by_layers(swap_attention=True)
    fewer, _ = held_by_layers(swap_attention=True, recompute_num_layers=2)
    tensor = 128 * 64 * 4
    # A layer's two norm inputs, and the inputs of QKV, attention and its projection.
    assert nothing == 0 and hosted >= 4 * 7 * tensor
    # The last layer's are still leaving, and the first's input is the caller's.
    assert plain - kept == hosted * 3 // 4 - tensor, (plain, kept, hosted, fewer, tensor)
    assert kept - fewer >= 2 * 4 * tensor


def test_op_modes_reach_hccl(data_flags, tmp_path):
    from megatron.core import mpu

    (settings := tmp_path / "groups.yaml").write_text("cp: {hccl_buffer_size: 64}")
    modes = "--hccl-op-mode cp:3;default_group:2 --nccl-communicator-config-path"
    with mock.patch.object(dist, "destroy_process_group"):
        run_launcher(words(TINY, LLAMA, data_flags, "--bf16 --train-iters 1", modes, settings))
    groups = (dist.group.WORLD, mpu.get_context_parallel_group(), mpu.get_model_parallel_group())
    world, cp, other = (x._get_backend(torch.device("npu")).options.hccl_config for x in groups)
    assert world["hccl_op_expansion_mode"] == 2 and "hccl_op_expansion_mode" not in other
    assert (cp["hccl_op_expansion_mode"], cp["hccl_buffer_size"]) == (3, 64)


def test_determinism_reaches_canns_switches():
    from mindspeed_adapter.patches.platform import ascend

    args = argparse.Namespace(deterministic_mode=False, npu_deterministic=True)
    with mock.patch.dict(os.environ):
        ascend.make_hccl_deterministic(args)
        assert os.environ["CLOSE_MATMUL_K_SHIFT"] == "1"
        assert not any(ascend.check_hccl_is_deterministic(args))
        os.environ["HCCL_DETERMINISTIC"] = "False"
        assert "Unset it" in next(ascend.check_hccl_is_deterministic(args))


def profile_args(folder, **options):
    from mindspeed_adapter.patches.platform.profiler import feature

    defaults = {flag.dest: flag.default for flag in feature.flags if flag.parsing}
    defaults |= {"profile_save_path": str(folder), "use_pytorch_profiler": False, "rank": 3}
    return argparse.Namespace(**defaults | options)


def test_options_reach_the_ascend_profiler(tmp_path):
    from torch_npu import profiler

    levels = {"level_none": "Level_none", "level0": "Level0", "level1": "Level1"}
    for (level, name), on in itertools.product(levels.items(), (False, True)):
        switches = "with_cpu record_shapes with_stack with_memory data_simplification".split()  # noqa: SIM905
        options = {f"profile_{each}": on for each in switches}
        options |= {"profile_level": level, "profile_export_type": "db" if on else "text"}
        made = make_profiler(profile_args(tmp_path, **options), 1, 2)
        made.stopped, found = True, made.prof_if
        details = found.experimental_config
        assert profiler.ProfilerActivity.NPU in found.activities and len(found.activities) == 1 + on
        assert found.record_shapes == found.with_stack == found.profile_memory == on
        assert (details._profiler_level, details._data_simplification) == (name, on)
        assert details._export_type == [options["profile_export_type"]]
        assert (details._aic_metrics == profiler.AiCMetrics.PipeUtilization) == (level == "level1")


@pytest.mark.parametrize(
    ("run", "end", "traced"),
    [
        ([1, 2, 3, 4, 5, 6], 5, [3, 4]),
        ([4, 5, 6], 5, [4]),
        ([3, 4, 5, 6], -1, [3, 4, 5, 6]),
        ([5, 6], 5, []),
        ([1, 4, 5, 6], 6, [4, 5]),
    ],
)
def test_the_ascend_profiler_records_the_iterations_asked_for(tmp_path, run, end, traced):
    """torch_npu's own schedule runs. Only what would call CANN is replaced."""
    from torch_npu.profiler import profiler

    args = profile_args(tmp_path, profile_step_start=3, profile_step_end=end, iteration=run[0] - 1)
    args.train_iters, cann = 6, mock.Mock()
    with (
        mock.patch.object(profiler, "_ProfInterface", return_value=cann),
        tracing(args, cann.iteration) as step,
    ):
        for number in run:
            step(number, iteration=number - 1)
    calls = [call.args[0] if call[0] == "iteration" else call[0] for call in cann.mock_calls]
    assert calls.count("analyse") == bool(traced)
    if traced:
        assert calls[calls.index("start_trace") + 1 : calls.index("stop_trace")] == traced
