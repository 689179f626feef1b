"""Megatron's optimizers, built around the fused Adam."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from functools import partial
from itertools import product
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
        # The copy still knows whether to offload.
        adam = partial(precision_aware.PrecisionAwareAdam, copy(config))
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
        optimizer = build()
    if isinstance(optimizer.optimizer, torch.optim.SGD):  # Megatron gives it none, and cannot load.
        optimizer.init_state_fn = fill_state
    return optimizer


def l2_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Of them all, as [1], with no wait for the device."""
    if not tensors:
        return torch.zeros(1, device="cuda")
    if all(tensor.dtype == torch.float32 for tensor in tensors):
        norms = list(torch._foreach_norm(tensors))
    else:  # One fp32 copy at a time.
        norms = [torch.linalg.vector_norm(tensor.float()) for tensor in tensors]
    return torch.linalg.vector_norm(torch.stack(norms), dim=0, keepdim=True)


def with_one_scale(prepare_grads: Callable[[], bool], optimizers: list) -> bool:
    """`prepare_grads` unscales the gradients of all the optimizers, and tells of any overflow."""
    scalers = [x for each in optimizers if (x := getattr(each, "grad_scaler", None))]
    with ExitStack() as stack:
        for scaler in scalers:
            if scaler is not scalers[0]:  # A checkpoint's may have drifted apart.
                scaler.load_state_dict(scalers[0].state_dict())
            stack.enter_context(swapped(scaler, update=lambda found_inf: None))
        found_inf = prepare_grads()
    for scaler in scalers:
        scaler.update(found_inf)
    return found_inf


def fill_state(optimizer: Any, config: Any = None) -> None:
    """Give torch's `optimizer` the state that it otherwise makes in its first step."""
    names: tuple[str, ...] = ("exp_avg", "exp_avg_sq") * isinstance(optimizer, FusedAdam)
    for group in getattr(optimizer, "param_groups", ()):
        if isinstance(optimizer, torch.optim.SGD):
            names = ("momentum_buffer",) * bool(group["momentum"])
        elif names:
            group.setdefault("step", 0)
        for param, name in product(group["params"], names):
            if name not in optimizer.state[param]:
                optimizer.state[param][name] = torch.zeros_like(param)
