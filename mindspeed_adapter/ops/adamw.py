"""The AdamW update."""

import torch
from torch import Tensor


def adamw_(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Update parameters and both moments in place, in one pass over each.

    The lists hold tensors of matching shapes, on one device and of one dtype. `step` counts this
    update, from 1. torch_npu registers its kernel under torch's own operator, so one call serves
    every platform.
    """
    # What the NPU kernel does with an empty tensor is undocumented, and it has nothing to update.
    rows = [row for row in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True) if row[0].numel()]
    if not rows:
        return
    if not all(tensor.is_contiguous() for row in rows for tensor in row):
        # The kernel walks raw memory, and would pair the wrong elements without a word.
        raise ValueError("fused AdamW needs contiguous tensors. Pass --no-use-fused-adamw")
    params, grads, exp_avgs, exp_avg_sqs = map(list, zip(*rows, strict=True))
    count = torch.full((), step, dtype=torch.float32, device=params[0].device)
    torch._fused_adamw_(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        [],
        [count] * len(rows),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )
