"""Fused AdamW and gradient clipping."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE_OR_APEX, Feature
from mindspeed_adapter.patching.swap import swapped

feature = Feature(
    "optimizer", retire="Megatron's fallback is torch's fused AdamW, and it can resume."
)


feature.switch("--use-fused-adamw", "Fused AdamW.", config="optimizer")


@feature.wrap(
    "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups",
    "Without Transformer Engine or Apex, Adam is not fused, stores its step differently, and "
    "cannot hold main params. The offloading optimizer needs CUDA.",
    when=WITHOUT_TE_OR_APEX,
)
def use_fused_adam(original: Callable, config: Any) -> Any:
    from mindspeed_adapter.optim.build import build_optimizer

    return build_optimizer(original, config)


def keep_step_in_groups(original: Callable, self: Any) -> Any:
    from megatron.core.optimizer import distrib_optimizer

    from mindspeed_adapter.optim.adam import FusedAdam

    is_ours = isinstance(self.optimizer, FusedAdam)
    with swapped(distrib_optimizer, HAVE_APEX_OR_TE=is_ours, USING_APEX_OPTIMIZER=is_ours):
        return original()


for _method in ("state_dict", "load_state_dict"):
    feature.wrap(
        f"megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.{_method}",
        "The fused Adam keeps its step as Apex's does. The path for torch's Adam cannot resume.",
        when=WITHOUT_TE_OR_APEX,
    )(keep_step_in_groups)


@feature.wrap(
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.__init__",
    "It moves a group's fp32 parameters to the front after indexing them, so a half-precision "
    "model that has some saves one parameter's state as another's.",
    retire="Megatron indexes its groups after ordering them.",
)
def index_mixed_groups(original: Callable, self: Any) -> None:
    original()
    if self.is_stub_optimizer or self.ddp_config.use_megatron_fsdp:
        return
    groups = zip(self.model_fp32_groups, self.model_float16_groups, strict=True)
    for group, (full, half) in enumerate(groups):
        for order, param in enumerate(full + half):
            self.model_param_group_index_map[param] = (group, order)


@feature.wrap(
    "megatron.core.optimizer.distrib_optimizer:"
    "DistributedOptimizer._set_main_param_and_optimizer_states",
    "The shard of an fp32 parameter is a view that requires a gradient, so loading into it fails.",
    retire="Megatron loads optimizer state under no_grad.",
)
def load_without_grad(original: Callable) -> None:
    import torch

    with torch.no_grad():
        original()


@feature.replace(
    "megatron.core.utils:local_multi_tensor_l2_norm",
    "The fallback gradient norm waits for the device once a tensor.",
    retire="Megatron uses torch's foreach operators.",
)
def norm_without_waits(
    chunk_size: int, noop_flag: Any, tensor_lists: list[list], per_tensor: bool
) -> tuple[Any, None]:
    from mindspeed_adapter.optim.build import l2_norm

    return l2_norm([x for tensors in tensor_lists for x in tensors if x.numel()]), None


@feature.wrap(
    "megatron.core.utils:local_multi_tensor_scale",
    "The fallback for clipping makes a temporary, and two launches, for each tensor.",
    retire="Megatron uses torch's foreach operators.",
)
def clip_at_once(
    original: Callable, chunk_size: int, noop_flag: Any, tensor_lists: list[list], scale: float
) -> None:
    import torch

    if tensor_lists[0] is not tensor_lists[1]:
        return original()
    if tensors := [x for x in tensor_lists[0] if x.numel()]:
        torch._foreach_mul_(tensors, scale)
