"""The precision-aware optimizer: Adam holds the main params, so it can keep them on the host.

Gradients, clipping and checkpoint layout stay upstream's, and gradients stay on the device.
"""

from collections import deque
from itertools import chain
from typing import Any

import torch
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.optim.adam import FusedAdam
from mindspeed_adapter.optim.remainders import LARGEST_PIECE, piece_length

MAIN_PARAM = "master_param"


def _round_in_turn(moment: Tensor, step: int) -> None:
    """To bf16, up or down by a threshold that sweeps evenly from step to step.

    Rounded to the nearest, a second moment could never fall by the 0.1% that beta2 may ask for.
    """
    moment.view(torch.int32).add_(step * 40503 % 2**16).bitwise_and_(-(2**16))  # 2^16 / phi.


class PrecisionAwareAdam(FusedAdam):
    """Has what Megatron asks of Transformer Engine's Adam. Parameters are flat shards of weights.

    An fp32 weight is its own main param, since Megatron does not reload the main params of an fp32
    run.
    """

    def __init__(self, config: Any, params: Any, adam_w_mode: bool, **options: Any) -> None:
        # The other options repeat the config, and would end up in a checkpoint's groups.
        options = {name: options[name] for name in ("lr", "weight_decay", "betas", "eps")}
        options |= {"adam_w_mode": adam_w_mode, "use_kernel": config.use_fused_adamw}
        super().__init__(params, **options)
        self.config, self.runtime = config, platforms.current().runtime
        self.offloaded: set[Tensor] = set()
        self.overlaps = config.swap_optimizer or config.overlap_cpu_optimizer_d2h_h2d
        self.stream = self.runtime.Stream()

    def allocate(self) -> None:
        """Make the state of the shards that the groups now hold."""
        config = self.config
        params = [param for group in self.param_groups for param in group["params"]]
        total = sum(map(len, params))
        fraction = config.optimizer_offload_fraction if config.optimizer_cpu_offload else 0
        wanted, self.piece = total * fraction, LARGEST_PIECE
        if config.swap_optimizer:  # Two pieces are on the device at a time.
            wanted, self.piece = total, piece_length(total, 2 * config.swap_optimizer_times)
        for param in params:
            place: dict[str, Any] = {"device": param.device}
            if wanted > 0:
                wanted -= len(param)
                self.offloaded.add(param)
                place = {"device": "cpu", "pin_memory": config.swap_optimizer}
            main_param = param.detach()
            if param.dtype != torch.float32:
                main_param = torch.empty(len(param), dtype=torch.float32, **place).copy_(main_param)
            self.state[param] = {
                MAIN_PARAM: main_param,
                "exp_avg": torch.zeros(len(param), dtype=config.exp_avg_dtype, **place),
                "exp_avg_sq": torch.zeros(len(param), dtype=config.exp_avg_sq_dtype, **place),
            }

    def get_unscaled_state(self, param: Tensor, name: str) -> Tensor:
        """Checkpoints hold fp32, which is made on the host."""
        value = self.state[param][name]
        return value if value.dtype == torch.float32 else value.cpu().float()

    def set_scaled_state(self, param: Tensor, name: str, value: Tensor) -> None:
        self.state[param][name].copy_(value.detach())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """In place: torch would give the state its weight's device and dtype."""
        state = self.state
        super().load_state_dict(state_dict | {"state": {}})
        self.state = state
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, index in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(index, {}).items():
                    self.set_scaled_state(param, name, value)

    def update(self, group: dict[str, Any], params: list[Any]) -> None:
        if not self.config.swap_optimizer:  # Swapping reads no gradient on its stream.
            self.stream.wait_stream(self.runtime.current_stream())
        fetched: deque[tuple] = deque()
        for param in params:
            for start in range(0, len(param), self.piece):
                fetched.append(self._fetch(param, slice(start, start + self.piece)))
                if len(fetched) > self.overlaps:
                    self._update_fetched(group, *fetched.popleft())
        if fetched:
            self._update_fetched(group, *fetched.pop())
        if self.offloaded:
            self.stream.synchronize()

    def _fetch(self, param: Any, piece: slice) -> tuple:
        """Start bringing a piece's main param, gradient and moments to where it is updated."""
        state, is_offloaded = self.state[param], param in self.offloaded
        row = state[MAIN_PARAM], param.decoupled_grad, state["exp_avg"], state["exp_avg_sq"]
        homes = [tensor[piece] for tensor in row]
        is_main_offloaded = is_offloaded and param.dtype != torch.float32
        are_offloaded = is_main_offloaded, False, is_offloaded, is_offloaded
        on_host = is_offloaded and not self.config.swap_optimizer
        place: dict[str, Any] = {"device": param.device}
        if on_host:
            place = {"device": "cpu", "pin_memory": self.config.pin_cpu_grads}
        # Buffers are allocated and last used on this stream, so reusing their memory is safe.
        with self.runtime.stream(self.stream):
            near = [
                home
                if offloaded == on_host
                else torch.empty(len(home), dtype=home.dtype, **place).copy_(home, self.overlaps)
                for home, offloaded in zip(homes, are_offloaded, strict=True)
            ]
        return param.detach()[piece], homes, near, on_host, self.stream.record_event()

    def _update_fetched(
        self, group: dict, weight: Tensor, homes: list, near: list, on_host: bool, arrived: Any
    ) -> None:
        if on_host:
            arrived.synchronize()
        else:
            self.runtime.current_stream().wait_event(arrived)
        values = [tensor.float() for tensor in near]
        self._apply(group, *([tensor] for tensor in values))
        if near[3].dtype == torch.bfloat16:
            _round_in_turn(values[3], group["step"])
        # No copy both casts and changes device, which would go through a hidden buffer.
        leaving = []
        for index in (0, 2, 3):
            if near[index] is not values[index]:
                near[index].copy_(values[index])
            if near[index] is not homes[index]:
                leaving.append((homes[index], near[index]))
        if weight.dtype != torch.float32:
            rounded = weight
            if on_host:
                pin = self.config.pin_cpu_params
                rounded = torch.empty(len(weight), dtype=weight.dtype, device="cpu", pin_memory=pin)
                leaving.append((weight, rounded))
            rounded.copy_(values[0])
        if not on_host:
            self.stream.wait_stream(self.runtime.current_stream())
        with self.runtime.stream(self.stream):
            for home, value in leaving:
                home.copy_(value, self.overlaps)


class PrecisionAwareDistributedOptimizer(DistributedOptimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.is_stub_optimizer:
            self.optimizer.allocate()
            self._point_at_main_params()

    def _point_at_main_params(self) -> None:
        """--log-params-norm reads them."""
        params, shards = chain(*self.model_float16_groups), chain(*self.shard_float16_groups)
        for param, shard in zip(params, shards, strict=True):
            param.main_param = self.optimizer.state[shard][MAIN_PARAM]

    def _copy_model_params_to_main_params(self, state_dict: dict | None = None) -> None:
        """Upstream does nothing here, and the next step would undo the loaded weights."""
        saved = self._build_model_param_to_state_dict_param_map(state_dict) if state_dict else {}
        for param, (group, order) in self.model_param_group_index_map.items():
            owned = self._get_model_param_range_map(param)["param"]
            values = saved.get(param, param).view(-1)[owned.start : owned.end]
            shard = self.optimizer.param_groups[group]["params"][order]
            self.optimizer.set_scaled_state(shard, MAIN_PARAM, values)

    def offload_to_cpu(self) -> None:
        self._move(to_host=True)

    def restore_from_cpu(self) -> None:
        self._move(to_host=False)

    def _move(self, to_host: bool) -> None:
        """Upstream would part the shards from the weights, and bring offloaded state back."""
        if self.is_stub_optimizer:
            return
        for shard in self.get_parameters():
            if shard not in self.optimizer.offloaded:
                state = self.optimizer.state[shard]
                staying = {MAIN_PARAM} if shard.dtype == torch.float32 else set()
                for name in state.keys() - staying:
                    state[name] = state[name].to("cpu" if to_host else shard.device)
        self._point_at_main_params()
