"""Megatron's optimizers, built around the fused Adam."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import megatron.core.optimizer as upstream
import torch

from mindspeed_adapter.optim import precision_aware
from mindspeed_adapter.optim.adam import FusedAdam
from mindspeed_adapter.patching.swap import swapped


def build_optimizer(build: Callable, config: Any) -> Any:
    """`build` is the call of Megatron's builder."""
    adam: Any = partial(FusedAdam, use_kernel=config.use_fused_adamw)
    distributed = upstream.DistributedOptimizer
    if config.use_precision_aware_optimizer:
        adam = partial(
            precision_aware.PrecisionAwareAdam, copy(config)
        )  # The copy still knows whether to offload.
        distributed = precision_aware.PrecisionAwareDistributedOptimizer
    with (
        swapped(
            upstream,
            USING_PYTORCH_OPTIMIZER=False,
            Adam=adam,
            DistributedOptimizer=distributed,
            is_te_min_version=lambda version: False,
        ),
        swapped(config, optimizer_cpu_offload=False),
    ):
        return build()


def l2_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Of them all, as [1], with no wait for the device."""
    if not tensors:
        return torch.zeros(1, device="cuda")
    if all(tensor.dtype == torch.float32 for tensor in tensors):
        norms = list(torch._foreach_norm(tensors))
    else:  # One fp32 copy at a time.
        norms = [torch.linalg.vector_norm(tensor.float()) for tensor in tensors]
    return torch.linalg.vector_norm(torch.stack(norms), dim=0, keepdim=True)
