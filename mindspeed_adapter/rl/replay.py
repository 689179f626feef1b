"""Sending each token to the experts that the engine chose for it."""

from argparse import Namespace
from typing import Any

import numpy
import torch
from megatron.core import mpu
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.router_replay import RouterReplayAction
from torch import Tensor

from mindspeed_adapter.platforms.devices import default_device
from mindspeed_adapter.rl.objective import Trajectory


def choices(
    args: Namespace, samples: list[Trajectory], starts: list[int], places: Tensor
) -> Tensor:
    """[T, layers, top k], for the T of this rank's `places` that its routers see."""
    if args.sequence_parallel:
        places = places.chunk(args.tensor_model_parallel_size)[mpu.get_tensor_model_parallel_rank()]
    # No trained token depends on those that the engine did not route. They are spread evenly.
    turns = torch.arange((int(places.max()) + 1) * args.moe_router_topk) % args.num_experts
    whole = turns.short().view(-1, 1, args.moe_router_topk).repeat(1, args.num_layers, 1)
    for sample, start in zip(samples, starts, strict=False):
        if sample.experts is not None:
            target = whole[start : start + len(sample.experts)]
            target.copy_(torch.from_numpy(numpy.array(sample.experts[: len(target)])))
    return whole[places].to(default_device())


def follow(model: Any, routes: Tensor | None) -> None:
    """Until the next call, `model`'s routers follow `routes`. With None, they choose."""
    for router in model.modules():
        if isinstance(router, TopKRouter) and (replay := router.router_replay):
            replay.clear_indices()
            replay.clear_router_replay_action()
            if routes is not None:
                replay.set_target_indices(routes[:, router.layer_number - 1].long())
                replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
