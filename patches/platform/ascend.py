"""Where an NPU differs from a GPU in more than name."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import FOR_NPU, ON_NPU, Feature
from mindspeed_adapter.messages import log_once
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.platforms import npu

feature = Feature("ascend", is_stock=True)


feature.flag(
    "--deterministic-mode",
    "On an NPU it also sets `HCCL_DETERMINISTIC` and `CLOSE_MATMUL_K_SHIFT`, if unset.",
)
feature.toggle("--npu-deterministic", "`--deterministic-mode`.", status="alias")


@feature.translate
def make_hccl_deterministic(args: Any) -> None:
    args.deterministic_mode = args.deterministic_mode or args.npu_deterministic
    if args.deterministic_mode and FOR_NPU.holds():
        os.environ.setdefault("HCCL_DETERMINISTIC", "true")
        # Otherwise the order of a matmul's sums depends on where a row lies in its matrix.
        os.environ.setdefault("CLOSE_MATMUL_K_SHIFT", "1")


@feature.translate
def tune_environment(args: Any) -> None:
    """Only for a launch: an engine that shares a framework's process may need other values."""
    if ON_NPU.holds():
        npu.tune_environment()


@feature.check
def check_hccl_is_deterministic(args: Any) -> Iterator[str]:
    is_off = os.environ.get("HCCL_DETERMINISTIC", "").lower() == "false"
    if args.deterministic_mode and is_off and FOR_NPU.holds():
        yield (
            "HCCL_DETERMINISTIC is false, so reductions would not repeat under "
            "--deterministic-mode or --npu-deterministic. Unset it."
        )


feature.flag(
    "--distributed-timeout-minutes",
    "On an NPU it also sets `HCCL_EXEC_TIMEOUT` and `HCCL_CONNECT_TIMEOUT`, if unset. A longer "
    "`HCCL_EXEC_TIMEOUT` raises it.",
)


@feature.translate
def outlast_hccl(args: Any) -> None:
    """MindSpeed-LLM's scripts set the variable alone, and torch would end the wait before it."""
    minutes = npu.seconds("HCCL_EXEC_TIMEOUT") // 60 + 1
    if minutes > args.distributed_timeout_minutes and FOR_NPU.holds():
        log_once(f"--distributed-timeout-minutes is {minutes}, to outlast HCCL_EXEC_TIMEOUT.")
        args.distributed_timeout_minutes = minutes


@feature.wrap(
    "torch:distributed.init_process_group",
    "HCCL has time limits of its own, which a group's time-out does not reach.",
    retire="torch_npu derives them.",
    when=ON_NPU,
)
def pass_timeout_to_hccl(
    original: Callable,
    backend: Any = None,
    init_method: Any = None,
    timeout: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    from torch.distributed import default_pg_timeout

    npu.limit_waits(timeout or default_pg_timeout)
    original(backend, init_method, timeout, *args, **kwargs)


@feature.wrap(
    "torch:distributed.distributed_c10d._set_pg_timeout",
    "`--distributed-timeout-seconds-after-init` would pass over HCCL's groups.",
    retire="torch asks any backend.",
    when=ON_NPU,
)
def change_hccl_timeout(original: Callable, timeout: Any, group: Any = None) -> None:
    import torch

    group, device = group or torch.distributed.group.WORLD, torch.device("npu")
    if device not in group._device_types:
        return original(timeout, group)
    group._get_backend(device)._set_default_timeout(timeout)


@feature.wrap(
    "megatron.core.transformer.moe.moe_utils:permute",
    "It sorts a bool mask, and an A2 or A3 sorts only floats on its AI Cores.",
    retire="CANN sorts integers on the AI Cores of every chip.",
    when=ON_NPU,
)
def sort_mask_as_floats(original: Callable) -> Any:
    import torch

    def argsort(mask: torch.Tensor, **options: Any) -> torch.Tensor:
        return torch.argsort(mask.float(), **options)

    with swapped(torch.Tensor, argsort=argsort):
        return original()


@feature.check_config
def refuse_float64(config: Any) -> Iterator[str]:
    if FOR_NPU.holds() and config.moe_router_dtype == "fp64":
        yield "--moe-router-dtype fp64: an NPU has no float64. Use fp32."


@feature.wrap(
    "torch:distributed.all_reduce",
    "Megatron's float64 clocks and counters stay on the host, and HCCL cannot reduce them.",
    retire="HCCL reduces float64 on every chip.",
    when=ON_NPU,
)
def reduce_float64_on_host(
    original: Callable, tensor: Any, op: Any = None, group: Any = None, *args: Any, **kwargs: Any
) -> Any:
    import torch

    from mindspeed_adapter.parallel.float64 import all_reduce_float64

    op = torch.distributed.ReduceOp.SUM if op is None else op
    is_host_double = tensor.dtype == torch.float64 and tensor.device.type == "cpu"
    if is_host_double and "gloo" not in torch.distributed.get_backend(group):
        return all_reduce_float64(tensor, op, group)
    return original(tensor, op, group, *args, **kwargs)


@feature.replace(
    "megatron.core.optimizer.grad_scaler:MegatronGradScaler.inv_scale",
    "It goes through float64. The fp32 reciprocal is the same number.",
    retire="Megatron drops the cast.",
    when=ON_NPU,
)
def invert_scale_in_fp32(self: Any) -> Any:
    return self.scale.reciprocal()


@feature.wrap(
    "megatron.core.transformer.module",
    "It recognises tensors to cast by their CPU and CUDA classes, and would skip an NPU's.",
    retire="Megatron compares dtypes.",
    when=ON_NPU,
    runs="import",
)
def recognise_npu_tensors(module: Any) -> None:
    from mindspeed_adapter import platforms

    runtime = platforms.current().runtime
    module._FLOAT_TYPES += (runtime.FloatTensor,)
    module._HALF_TYPES += (runtime.HalfTensor,)
    module._BF16_TYPES += (runtime.BFloat16Tensor,)


def count_npu_as_cuda(original: Callable) -> Any:
    import torch

    # Only for these calls: torch and transformers take `is_cuda` as leave to use CUDA itself.
    with swapped(torch.Tensor, is_cuda=property(lambda tensor: tensor.device.type == "npu")):
        return original()


for _target in (
    "megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
    "megatron.core.optimizer.optimizer:MegatronOptimizer.offload_to_cpu",
    "megatron.core.optimizer.optimizer:MegatronOptimizer.restore_from_cpu",
):
    feature.wrap(
        _target,
        "It asks `is_cuda` to learn whether a tensor is on the device.",
        retire="Megatron asks `is_cpu`.",
        when=ON_NPU,
    )(count_npu_as_cuda)


@feature.wrap(
    "megatron.training.dist_signal_handler:get_device",
    "`--exit-signal-handler` raises on any backend but NCCL and gloo.",
    retire="Megatron asks the backend for its device.",
    when=ON_NPU,
)
def signal_over_hccl(original: Callable, local_rank: int | None) -> Any:
    import torch

    if torch.distributed.get_backend() == "gloo":
        return original()
    return torch.device("npu" if local_rank is None else f"npu:{local_rank}")
