"""Adam, with the interface and the stored state of Apex's and Transformer Engine's `FusedAdam`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from mindspeed_adapter.ops.adamw import adamw_
from mindspeed_adapter.optim.remainders import split_of


def _has_grad(param: Tensor) -> bool:
    """Megatron hands over a gradient whose dtype may not be the weight's as `decoupled_grad`."""
    return getattr(param, "decoupled_grad", None) is not None or param.grad is not None


class FusedAdam(torch.optim.Adam):
    """The step is one integer in each group, and a parameter's state is its two moments.

    That is what Megatron stores on GPUs, so optimizer state moves between the two.
    """

    def __init__(
        self, params: Any, *, adam_w_mode: bool = True, use_kernel: bool = True, **options: Any
    ) -> None:
        # Megatron's default is None, and its scheduler then sets each group's rate.
        super().__init__(params, options.pop("lr", None) or 0.0, **options)
        self.adam_w_mode, self.use_kernel = adam_w_mode, use_kernel
        for group in self.param_groups:
            group["bias_correction"] = True  # Transformer Engine reads it from a checkpoint.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also reached by `load_state_dict`. Takes a step stored as torch's own Adam does, too."""
        torch.optim.Optimizer.__setstate__(self, state)
        for group in self.param_groups:
            step = group.get("step")
            for param in group["params"]:
                step = self.state.get(param, {}).pop("step", step)
            if step is not None:
                group["step"] = int(step)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            self.update(group, [param for param in group["params"] if _has_grad(param)])
        return loss

    def update(self, group: dict[str, Any], params: list[Tensor]) -> None:
        """Apply the group's current step to some of its parameters."""
        whole = []
        for param in params:
            if not (state := self.state[param]):
                state.update(exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
            row: list[Any] = [param.grad, state["exp_avg"], state["exp_avg_sq"]]
            if split := split_of(param):
                split.update(partial(self._update_piece, group, [each.view(-1) for each in row]))
            else:
                whole.append([param, *row])
        if whole:
            self._apply(group, *map(list, zip(*whole, strict=True)))

    def _update_piece(self, group: dict, row: list[Tensor], piece: slice, values: Tensor) -> None:
        self._apply(group, [values], *([each[piece]] for each in row))

    def _apply(self, group: dict[str, Any], *columns: list[Any]) -> None:
        params, grads, exp_avgs, exp_avg_sqs = columns
        options = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        # The NPU kernel has only the decoupled weight decay.
        if self.use_kernel and self.adam_w_mode:
            options |= {"step": group["step"], "betas": group["betas"]}
            adamw_(params, grads, exp_avgs, exp_avg_sqs, **options)
            return
        steps = [torch.tensor(group["step"] - 1.0) for _ in params]
        options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "foreach": False}
        options |= {"decoupled_weight_decay": self.adam_w_mode, "amsgrad": False, "maximize": False}
        adam(params, grads, exp_avgs, exp_avg_sqs, [], steps, **options)
