"""The norm layer."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.ops.rms_norm import rms_norm
from mindspeed_adapter.platforms.devices import default_device


class Norm(torch.nn.Module):
    """RMSNorm or LayerNorm over the last dimension, as `config.normalization` says."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        if config.normalization not in ("RMSNorm", "LayerNorm"):
            raise AdapterError(f"Unknown norm {config.normalization}. Use RMSNorm or LayerNorm.")
        self.config, self.eps = config, eps
        self.weight = self._parameter(hidden_size, 0 if config.layernorm_zero_centered_gamma else 1)
        self.bias = self._parameter(hidden_size, 0) if config.normalization == "LayerNorm" else None

    def _parameter(self, size: int, value: float) -> torch.nn.Parameter:
        device = None if self.config.use_cpu_initialization else default_device()
        data = torch.full((size,), value, dtype=self.config.params_dtype, device=device)
        parameter = torch.nn.Parameter(data)
        # Each rank sees only its own tokens. The mark makes Megatron sum the gradients over TP.
        vars(parameter)["sequence_parallel"] = self.config.sequence_parallel
        return parameter

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """x: [..., H]. The output has the weight's dtype, also for an fp32 residual stream."""
        weight: torch.Tensor = self.weight
        x = x.to(weight.dtype)
        if self.config.layernorm_zero_centered_gamma:
            weight = weight.float() + 1  # In bf16, the sum would round small weights away.
        if self.bias is None and self.config.use_fused_rmsnorm:
            return rms_norm(x, weight, self.eps)
        wide = x.to(weight.dtype)
        if self.bias is None:
            return F.rms_norm(wide, weight.shape, weight, self.eps).to(x.dtype)
        return F.layer_norm(wide, weight.shape, weight, self.bias.to(weight), self.eps).to(x.dtype)
