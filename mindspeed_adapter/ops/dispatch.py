"""Choosing between the NPU kernel and the fallback, and what the fallbacks share."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from mindspeed_adapter.messages import log_rank_0, logger

HALF = (torch.float16, torch.bfloat16)
KERNEL_DTYPES = (*HALF, torch.float32)


def use_kernel(operator: str, tensor: torch.Tensor, limits: dict[str, bool] | None = None) -> bool:
    """Whether `tensor` is on an NPU and within the kernel's documented limits.

    `limits` maps what the kernel needs, in words, to whether it holds. Each reason for running
    the fallback is logged once.
    """
    if tensor.device.type != "npu":
        _log_once(logging.INFO, operator, f"the device is {tensor.device.type}")
        return False
    common = {
        "fp16, bf16 or fp32": tensor.dtype in KERNEL_DTYPES,
        "input that is not empty": tensor.numel() > 0,
    }
    for need, holds in (common | (limits or {})).items():
        if not holds:
            _log_once(logging.WARNING, operator, f"the NPU kernel needs {need}")
            return False
    return True


def at_least_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in the dtype that sums and exponentials are computed in."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def batched_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Both have two batch axes."""
    return left.flatten(0, 1).bmm(right.flatten(0, 1)).unflatten(0, left.shape[:2])


def add_batched_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if total.is_cpu and total.dtype in HALF:  # The cpu platform speeds up only this form.
        total.add_(batched_product(left, right))
    else:
        total.view(-1, *total.shape[2:]).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))


@functools.cache
def _log_once(level: int, operator: str, reason: str) -> None:
    text = f"{operator} runs its fallback: {reason}"
    logger.log(level, text) if level > logging.INFO else log_rank_0(text, level)


def recomputed(function: Callable, *inputs: Any) -> Any:
    """Call `function`, and again in backward. It must draw no random numbers."""
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
