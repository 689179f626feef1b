"""The norm layer."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import Parameter

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.ops.rms_norm import add_rms_norm, rms_norm
from mindspeed_adapter.platforms.devices import default_device


class Norm(torch.nn.Module):
    """RMSNorm or LayerNorm over the last dimension, as `config.normalization` says."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.config, self.eps = config, eps
        self.weight, self.bias = norm_parameters(config, hidden_size)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With `residual`, it returns their sum, which carries its norm until that is asked for."""
        if residual is not None:
            total, normed = add_rms_norm(x, residual, self.weight, self.eps)
            vars(total)["normed"] = (self, total._version, normed)
            return total
        owner, version, normed = vars(x).pop("normed", (None, None, None))
        if owner is self and version == x._version:
            return normed
        return normalize(self.config, self.weight, self.bias, self.eps, x)


def norm_parameters(config: TransformerConfig, size: int) -> tuple[Parameter, Parameter | None]:
    """A norm's weight and bias."""
    if config.normalization not in ("RMSNorm", "LayerNorm"):
        raise AdapterError(f"Unknown norm {config.normalization}. Use RMSNorm or LayerNorm.")
    device = None if config.use_cpu_initialization else default_device()

    def filled(value: float) -> Parameter:
        parameter = Parameter(torch.full((size,), value, dtype=config.params_dtype, device=device))
        # Each rank sees only its own tokens. The mark makes Megatron sum the gradients over TP.
        vars(parameter)["sequence_parallel"] = config.sequence_parallel
        return parameter

    weight = filled(0 if config.layernorm_zero_centered_gamma else 1)
    return weight, filled(0) if config.normalization == "LayerNorm" else None


def normalize(
    config: TransformerConfig, weight: Tensor, bias: Tensor | None, eps: float, x: Tensor
) -> Tensor:
    """x: [..., H]. The output has the weight's dtype, also for an fp32 residual stream."""
    x = x.to(weight.dtype)
    if config.layernorm_zero_centered_gamma:
        weight = weight.float() + 1  # In bf16, the sum would round small weights away.
    if bias is None and config.use_fused_rmsnorm:
        return rms_norm(x, weight, eps)
    wide = x.to(weight.dtype)
    if bias is None:
        return F.rms_norm(wide, weight.shape, weight, eps).to(x.dtype)
    return F.layer_norm(wide, weight.shape, weight, bias.to(weight), eps).to(x.dtype)
