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

from mindspeed_adapter.layers.mxfp8 import recipe_of
from mindspeed_adapter.ops.grouped_matmul import GroupedMatmul, Groups, grouped_matmul
from mindspeed_adapter.platforms.devices import upload


class Grouped:
    """Stands before one of Megatron's classes of experts, and computes them together."""

    config: TransformerConfig
    activation_func: Callable
    linears: Callable[[str, slice, Groups, bool], Any]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        config = self.config
        if config.recompute_granularity == "selective" and "moe_act" in config.recompute_modules:
            self.config = copy.copy(config)
            self.config.recompute_activation_function = True

    def forward(self, rows: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """rows: [M, H], ordered by expert. counts: [experts], on the host. probs: [M]."""
        groups = Groups(counts.tolist(), upload(counts, rows.device))
        return self.prepare(slice(None), groups)(rows, probs), None

    def prepare(
        self, which: slice, groups: Groups, defer: bool = False
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The function of rows and probs that some of the experts compute, for one use.

        With `defer`, backward computes the weights' gradients when it gets back to this call.
        """
        fc1, fc2 = (self.linears(x, which, groups, defer) for x in ("linear_fc1", "linear_fc2"))
        return partial(self._compute, fc1, fc2)

    def _compute(self, fc1: Any, fc2: Any, rows: Tensor, probs: Tensor) -> Tensor:
        if self.config.moe_apply_probs_on_input:
            rows, probs = (rows * probs[:, None]).to(rows.dtype), torch.ones_like(probs)
        fc2.bias_scale = probs[:, None]
        # Megatron's MLP supplies the activation, with its fusion and recomputation.
        mlp = SimpleNamespace(
            config=self.config, activation_func=self.activation_func, linear_fc1=fc1, linear_fc2=fc2
        )
        return MLP.forward(mlp, rows, probs)[0]


class GroupedExperts(Grouped, SequentialMLP):
    """Megatron's sequential experts, computed together.

    The parameters are theirs, one for each expert. So initialisation, checkpoints and the
    optimizer's state, which is stored by position, are the same with and without this class.
    """

    def __init__(self, num_local_experts: int, config: TransformerConfig, **options: Any) -> None:
        submodules = MLPSubmodules(linear_fc1=ExpertColumnLinear, linear_fc2=ExpertRowLinear)
        super().__init__(num_local_experts, config, submodules, **options)
        self.activation_func = self.local_experts[0].activation_func

    def linears(self, name: str, which: slice, groups: Groups, defer: bool) -> "Linears":
        # Calling a module is what makes --overlap-param-gather wait for its weights.
        experts = [(getattr(each, name)(), "") for each in list(self.local_experts)[which]]
        return Linears(experts, groups, defer)


class Linears(torch.nn.Module):
    """One linear layer of several experts. Each is a module, and its parameters' suffix there."""

    bias_scale: Tensor | float = 1.0

    def __init__(
        self,
        experts: Sequence[tuple[Any, str]],
        groups: Groups,
        defer: bool = False,
    ) -> None:
        super().__init__()
        weights, self.biases = (
            tuple(getattr(module, kind + suffix) for module, suffix in experts)
            for kind in ("weight", "bias")
        )
        self.groups, self.experts = groups, tuple(experts)
        self.make = partial(GroupedMatmul, weights, groups, recipe_of(experts[0][0]))
        self.product = self.make() if defer else None

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        out = self.multiply(x)
        if self.biases[0] is not None:
            out = add_biases(out, self.biases, self.groups, self.bias_scale)
        return out, None

    def multiply(self, x: Tensor) -> Tensor:
        out = (self.product or self.make())(x)
        if scale := getattr(self.experts[0][0], "lora_scale", None):
            A, B = zip(*(module.factors(suffix) for module, suffix in self.experts), strict=True)
            out = out + grouped_matmul(grouped_matmul(x, A, self.groups) * scale, B, self.groups)
        return out


def add_biases(out: Tensor, biases: Sequence[Tensor], groups: Groups, scale: Any) -> Tensor:
    """out: [M, N]. biases: G of [N]. scale: [M, 1], or a number."""
    # In fp32, since backward sums over an expert's rows in this dtype.
    table = torch.stack(list(biases)).float()
    rows = table.repeat_interleave(groups.counts, 0, output_size=len(out))
    return (out + rows * scale).to(out.dtype)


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
