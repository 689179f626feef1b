"""A router's choice of experts, on torch_npu's kernel."""

import torch
from torch import Tensor

from mindspeed_adapter.ops.dispatch import use_kernel


def choose_experts(
    logits: Tensor, top_k: int, is_sigmoid: bool, bias: Tensor | None, groups: int, kept: int
) -> Tensor | None:
    """The `top_k` best scores plus `bias`, in the best `kept` of `groups`. None off the kernel.

    logits: [T, E] and bias: [E], in fp32. A group counts as its best `top_k // kept`, as in
    Megatron. Returns [T, top_k].
    """
    size, counted = logits.shape[1] // groups, top_k // kept if kept < groups else 1
    limits = {
        "more than 2 experts a group": size > 2,
        "at most 2048 experts, with groups rounded up to 32": groups * (size + -size % 32) <= 2048,
        "groups that count as their best one or two": counted in (1, 2),
    }
    if not use_kernel("top-k routing", logits, limits):
        return None
    grouping = {"group_count": groups, "k_group": kept, "group_select_mode": counted - 1}
    kernel = torch.ops.npu.npu_moe_gating_top_k
    return kernel(logits.detach(), top_k, bias=bias, norm_type=int(is_sigmoid), **grouping)[
        1
    ].long()
