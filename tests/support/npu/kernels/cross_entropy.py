"""loss = -log softmax(input)[target]. Only the forward: the adapter has its own backward."""

import torch

from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_cross_entropy_loss(input, target, weight, reduction, label_smoothing, **options):
    """input [N, C], target [N] -> loss [N], log_prob [N, C], both in the input's dtype."""
    if weight is not None or reduction != "none" or label_smoothing or options["return_zloss"]:
        raise NotImplementedError("only the plain per-token loss is written")
    require_floats(input)
    require(input.dim() == 2 and target.shape == input.shape[:1], "shapes must be [N, C] and [N]")
    require(target.dtype == torch.int64, "target must be int64")
    require(input.numel() > 0, "input must not be empty")
    require(len(input) <= 200_000, "N must be at most 200000")
    require(((target >= 0) & (target < input.shape[1])).all(), "target must lie in [0, C)")
    shifted = input.float() - input.float().amax(1, keepdim=True)
    log_prob = (shifted - shifted.exp().sum(1, keepdim=True).log()).to(input.dtype)
    return -log_prob[torch.arange(len(input)), target], log_prob, *input.new_empty(2, 0)
