"""A router's scores, its choice of groups, and its choice of experts in them."""

import torch

from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_moe_gating_top_k(x, k, bias, k_group, group_count, group_select_mode, norm_type, **rest):
    """x [T, E] -> weights [T, k], int32 experts [T, k], and scores that are not asked for."""
    require_floats(x)
    size = x.shape[1] // group_count
    require(x.dim() == 2 and size * group_count == x.shape[1], "groups must divide the experts")
    require(size > 2 and -(-size // 32) * 32 * group_count <= 2048, "too few or too many experts")
    require(1 <= k_group <= group_count and 1 <= k <= k_group * size, "k must fit the groups")
    require(bias is None or (bias.dtype, bias.shape) == (x.dtype, x.shape[1:]), "bias must fit x")
    require(group_select_mode in (0, 1) and not rest["renorm"], "no such mode")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(1)
    ranked = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
    best = ranked.topk(group_select_mode + 1).values.sum(2).topk(k_group).indices
    hidden = torch.ones(len(x), group_count, dtype=torch.bool).scatter_(1, best, False)
    experts = ranked.masked_fill(hidden[..., None], -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, experts)
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + rest["eps"])
    weights = (weights * rest["routed_scaling_factor"]).to(x.dtype)
    return (
        weights,
        experts.int(),
        scores if rest["out_flag"] else torch.full_like(scores, torch.nan),
    )
