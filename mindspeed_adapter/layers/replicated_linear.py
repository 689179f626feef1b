"""A linear layer that every tensor-parallel rank holds whole."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mindspeed_adapter.platforms.devices import default_device


class ReplicatedLinear(torch.nn.Module):
    """Stands where Transformer Engine's `duplicated` linear does. It has no bias."""

    def __init__(self, input_size: int, output_size: int, config: TransformerConfig) -> None:
        super().__init__()
        device = None if config.use_cpu_initialization else default_device()
        weight = torch.empty(output_size, input_size, dtype=torch.float32, device=device)
        if config.perform_initialization:
            # From the default generator, which has one state on all tensor-parallel ranks.
            config.init_method(weight)
        self.weight = torch.nn.Parameter(weight.to(config.params_dtype))
        # Each rank sees only its own tokens. The mark makes Megatron sum the gradients over TP.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        """x: [..., input_size]. Returns the output and no bias, as Megatron's linears do."""
        return self._forward_impl(x, self.weight), None

    def _forward_impl(self, input: Tensor, weight: Tensor) -> Tensor:
        return F.linear(input, weight)

    def get_extra_state(self) -> None:
        """Transformer Engine looks for this entry in a checkpoint."""

    def set_extra_state(self, state: Any) -> None:
        """It holds FP8 scales, which have no use here."""

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args)
