"""An RMSNorm of queries or keys that spans all of their heads."""

from typing import Any

from megatron.core import mpu
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from torch import Tensor

from mindspeed_adapter.layers.norm import Norm


class HeadsNorm(Norm):
    """Every rank has the whole weight, whose gradient Megatron sums as any QK norm's."""

    def __init__(self, heads: int, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(config, heads * hidden_size, eps)

    def forward(self, x: Tensor, residual: None = None) -> Tensor:  # type: ignore[override]
        """x: [S, B, N / TP, D]. With fewer heads than ranks, neighbouring ranks have the same."""
        group = mpu.get_tensor_model_parallel_group()
        if group.size() == 1:
            return super().forward(x.flatten(2)).view_as(x)
        wide, weights = x.float(), self.weight.view(-1, *x.shape[2:])
        # Each rank uses the sum for its own heads, so the sum's gradient is summed too.
        total = reduce_from_tensor_model_parallel_region(wide.square().mean((2, 3), True), group)
        mean = copy_to_tensor_model_parallel_region(total, group) / group.size()
        weight = weights[group.rank() * len(weights) // group.size()]
        return (wide * (mean + self.eps).rsqrt()).to(x.dtype) * weight
