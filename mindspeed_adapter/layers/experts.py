"""Routed experts on grouped matmuls."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor

from mindspeed_adapter.ops.grouped_matmul import GroupedMatmul, Groups, grouped_matmul


class GroupedExperts(SequentialMLP):
    """Megatron's sequential experts, computed together.

    The parameters are theirs, one for each expert. So initialisation, checkpoints and the
    optimizer's state, which is stored by position, are the same with and without this class.
    """

    config: TransformerConfig

    def __init__(self, num_local_experts: int, config: TransformerConfig, **options: Any) -> None:
        submodules = MLPSubmodules(linear_fc1=ExpertColumnLinear, linear_fc2=ExpertRowLinear)
        super().__init__(num_local_experts, config, submodules, **options)
        if config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules:
            self.config = copy.copy(self.config)
            self.config.recompute_activation_function = True

    def forward(self, rows: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """rows: [M, H], ordered by expert. counts: [experts], on the host. probs: [M]."""
        groups = Groups(counts.tolist(), counts.to(rows.device, non_blocking=True))
        return self.prepare(slice(None), groups)(rows, probs), None

    def prepare(
        self, which: slice, groups: Groups, defer: bool = False
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The function of rows and probs that some of the experts compute, for one use.

        With `defer`, backward computes the weights' gradients when it gets back to this call.
        """
        # Calling a module is what makes --overlap-param-gather wait for its weights.
        lent = [(each.linear_fc1(), each.linear_fc2()) for each in list(self.local_experts)[which]]
        accumulate = self.config.gemm_gradient_accumulation_fusion
        fc1, fc2 = (_Linears(each, groups, accumulate, defer) for each in zip(*lent, strict=True))
        return partial(self._compute, fc1, fc2)

    def _compute(self, fc1: "_Linears", fc2: "_Linears", rows: Tensor, probs: Tensor) -> Tensor:
        if self.config.moe_apply_probs_on_input:
            rows, probs = (rows * probs[:, None]).to(rows.dtype), torch.ones_like(probs)
        fc2.bias_scale = probs[:, None]
        # Megatron's MLP supplies the activation, with its fusion and recomputation.
        mlp = SimpleNamespace(
            config=self.config,
            activation_func=self.local_experts[0].activation_func,
            linear_fc1=fc1,
            linear_fc2=fc2,
        )
        return MLP.forward(mlp, rows, probs)[0]


class _Linears(torch.nn.Module):
    """One linear layer of several experts."""

    def __init__(self, lent: Sequence[Any], groups: Groups, accumulate: bool, defer: bool) -> None:
        super().__init__()
        weights, self.biases = zip(*((each.weight, each.bias) for each in lent), strict=True)
        self.groups, self.lent = groups, tuple(lent)
        self.make = partial(GroupedMatmul, weights, groups, accumulate)
        self.product = self.make() if defer else None
        self.bias_scale: Tensor | float = 1.0

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        out = (self.product or self.make())(x)
        if hasattr(self.lent[0], "lora_A"):
            A, B = zip(*(each.factors() for each in self.lent), strict=True)
            low = grouped_matmul(x, A, self.groups) * self.lent[0].lora_scale
            out = out + grouped_matmul(low, B, self.groups)
        if self.biases[0] is not None:
            # In fp32, since backward sums over an expert's rows in this dtype.
            biases = torch.stack(self.biases).float()
            biases = biases.repeat_interleave(self.groups.counts, 0, output_size=len(x))
            out = (out + biases * self.bias_scale).to(out.dtype)
        return out, None


class _Lending:
    """A linear layer that, called with no input, returns itself."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return self


class ExpertColumnLinear(_Lending, ColumnParallelLinear):
    pass


class ExpertRowLinear(_Lending, RowParallelLinear):
    pass
