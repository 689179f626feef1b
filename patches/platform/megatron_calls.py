"""The places where Megatron itself insists on CUDA."""

import importlib.util
from collections.abc import Callable
from typing import Any

from mindspeed_adapter import platforms
from mindspeed_adapter.features import OFF_CUDA, ON_CPU, Feature
from mindspeed_adapter.patching.swap import swapped

feature = Feature("platform", retire="Megatron uses torch.accelerator.", is_stock=True)

CUDA_TYPES = "It compares `Tensor.type()` with `torch.cuda.*` strings."

feature.flag(
    "--distributed-backend", "`nccl` means HCCL on an NPU, and gloo on the CPU.", status="alias"
)


@feature.wrap(
    "megatron.training.initialize:_set_random_seed",
    "It seeds the RNG tracker only if it counts a device.",
    when=ON_CPU,
)
def seed_without_a_device(original: Callable) -> None:
    import torch

    with swapped(torch.cuda, device_count=lambda: 1):
        original()


@feature.wrap(
    "megatron.core.tensor_parallel.random:get_cuda_rng_tracker",
    "Frameworks too seed it only if they count a device, and otherwise seed just torch.",
    when=ON_CPU,
)
def seed_on_first_use(original: Callable) -> Any:
    import torch
    from megatron.core import mpu, tensor_parallel

    tracker = original()
    if not tracker.is_initialized() and mpu.model_parallel_is_initialized():
        with torch.random.fork_rng(devices=[]):
            tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed() % 2**63)
    return tracker


@feature.wrap(
    "megatron.training.initialize:initialize_megatron",
    "It asserts CUDA, and builds no parallel groups unless it counts a device.",
    when=ON_CPU,
)
def start_without_a_device(original: Callable) -> Any:
    import torch

    with swapped(torch.cuda, device_count=lambda: 1):
        return original(allow_no_cuda=True)


@feature.wrap(
    "megatron.training.arguments:validate_args",
    "It asks for the CUDA compute capability, and for CUDA_DEVICE_MAX_CONNECTIONS on old GPUs.",
    when=OFF_CUDA,
)
def skip_gpu_generation_checks(original: Callable) -> Any:
    import torch
    from megatron.training import arguments

    newest = 10
    with (
        swapped(torch.cuda, get_device_capability=lambda: (newest, 0)),
        swapped(arguments, get_device_arch_version=lambda: newest),
    ):
        return original()


@feature.replace(
    "megatron.training.initialize:_warmup_jit_function",
    "Nothing is compiled, so there is nothing to warm up.",
    retire="`--disable-jit-fuser` skips the warm-up.",
    when=OFF_CUDA,
)
def skip_warm_up(**sizes: Any) -> None:
    return None


@feature.wrap(
    "megatron.core.datasets.utils:compile_helpers",
    "It runs `make`, but the wheel has the built helper and no Makefile.",
    retire="Megatron skips a helper that is already built.",
)
def use_built_helpers(original: Callable) -> None:
    if importlib.util.find_spec("megatron.core.datasets.helpers_cpp") is None:
        original()


@feature.replace(
    "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
    "It writes to CUDA's generators directly, through names private to torch.cuda.",
    when=OFF_CUDA,
)
def set_platform_rng_state(new_state: Any, device: Any, graph_safe: bool) -> None:
    platforms.current().runtime.set_rng_state(new_state)


@feature.wrap(
    "megatron.training.datasets.data_samplers:build_pretraining_data_loader",
    "On the CPU a loader draws from dropout's generator, and only some tensor-parallel ranks have "
    "a loader, so their dropout masks would differ. Its workers can only be forked.",
    retire="Megatron gives its loaders a generator and a start method.",
    when=OFF_CUDA,
)
def set_up_loader(original: Callable) -> Any:
    import torch

    loader = original()
    if not isinstance(loader, torch.utils.data.DataLoader):
        return loader
    if loader.num_workers and loader.multiprocessing_context is None:
        loader.multiprocessing_context = "fork"  # Not the default from Python 3.14 on.
    if ON_CPU.holds():
        loader.generator = torch.Generator().manual_seed(torch.initial_seed())
        loader.pin_memory = False
    return loader


@feature.wrap(
    "megatron.core.transformer.module:Float16Module.__init__",
    "Half-precision matmuls are many times slower than fp32 on most CPUs.",
    retire="torch's CPU kernels are as fast in half precision.",
    when=ON_CPU,
)
def widen_half_products(original: Callable) -> None:
    from mindspeed_adapter.platforms.cpu_matmul import compute_half_products_in_fp32

    compute_half_products_in_fp32()
    original()


@feature.wrap(
    "megatron.training.models.dist_utils:prepare_existing_model_chunks_for_distributed_training",
    "Under `--use-cpu-initialization` the model would stay on the host.",
    retire="Megatron moves it, as its older `get_model` does.",
)
def move_to_device(
    original: Callable, model_list: list, transformer_config: Any, use_torch_fsdp2: bool
) -> Any:
    # FSDP2 moves its own shards, and a meta model is made on the device later.
    is_elsewhere = use_torch_fsdp2 or transformer_config.init_model_with_meta_device
    if transformer_config.use_cpu_initialization and not is_elsewhere:
        for chunk in model_list:
            chunk.cuda()
    return original()


def report_cuda_types(original: Callable) -> Any:
    import torch

    real = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        found = real(tensor, *args, **kwargs)
        return f"torch.cuda.{found.rpartition('.')[2]}" if isinstance(found, str) else found

    with swapped(torch.Tensor, type=cuda_type):
        return original()


for _target in (
    "megatron.core.optimizer.optimizer:Float16OptimizerWithFloat16Params.__init__",
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.__init__",
):
    feature.wrap(
        _target,
        CUDA_TYPES,
        retire="Megatron compares dtypes.",
        when=OFF_CUDA,
    )(report_cuda_types)


@feature.wrap(
    "megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu",
    "It leaves split sizes that are on the host already as tensors, which all-to-all refuses.",
    retire="It converts whatever the device.",
    when=ON_CPU,
)
def splits_as_numpy(original: Callable, tensor: Any, as_numpy: bool, record_stream: bool) -> Any:
    return tensor.numpy() if as_numpy and hasattr(tensor, "numpy") else tensor


@feature.wrap(
    "megatron.core.tensor_parallel.mappings:_gather_along_first_dim",
    "Expert tensor parallelism gathers pieces of unequal length, and gloo cannot.",
    retire="gloo has an uneven all-gather.",
    when=ON_CPU,
)
def gather_uneven(
    original: Callable,
    input_: Any,
    group: Any,
    output_split_sizes: list[int] | None,
    use_global_buffer: bool,
) -> Any:
    if output_split_sizes is None:
        return original()
    import torch
    from megatron.core.tensor_parallel import all_to_all

    copies = torch.cat([input_] * group.size())
    return all_to_all(group, copies, output_split_sizes, [len(input_)] * group.size())


@feature.replace(
    "megatron.core.parallel_state:get_nccl_options",
    "Group options are NCCL's. HCCL takes an `hccl_config` table, and gloo takes none.",
    retire="Megatron asks the backend for its options.",
    when=OFF_CUDA,
)
def platform_group_options(pg_name: str, nccl_comm_cfgs: dict[str, dict]) -> Any:
    if pg_name not in nccl_comm_cfgs or platforms.current().name == "cpu":
        return None
    from mindspeed_adapter.platforms import npu

    return npu.group_options(pg_name, nccl_comm_cfgs[pg_name])


feature.flag(
    "--nccl-communicator-config-path",
    "On an NPU, each group's `hccl_*` keys (such as `hccl_buffer_size`) go to HCCL, and NCCL's "
    "keys are refused. No effect on the CPU.",
)
feature.flag(
    "--high-priority-stream-groups",
    "HCCL and gloo have no stream priorities.",
    status="no-effect",
)
