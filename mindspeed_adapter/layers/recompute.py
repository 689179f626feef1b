"""Which layers recompute, and freeing a cheap output in forward to fill it again for backward."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from megatron.core.tensor_parallel import random
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from torch import Tensor
from torch.utils.checkpoint import detach_variable

# What stands for Megatron's `checkpoint` in the forward pass that this thread is running.
checkpoint: ContextVar[Callable | None] = ContextVar("checkpoint", default=None)


def turn_to_recompute(config: Any, index: int, vp_stage: int | None, by_rank: bool = False) -> int:
    """How many layers are chosen before the `index`-th of this stage.

    Counted for a whole rank, the first layer of every virtual stage comes before any second one.
    """
    if not (by_rank or config.enable_recompute_layers_per_pp_rank) or vp_stage is None:
        return index
    return sum(
        min(get_num_layers_to_build(config, stage), index + (stage < vp_stage))
        for stage in range(config.virtual_pipeline_model_parallel_size or 1)
    )


def config_of_layer(config: Any, index: int, vp_stage: int | None) -> Any:
    """With the switches off whose `--*-num-layers` leaves this layer out."""
    for switch in ("recompute_norm", "recompute_activation_function"):
        if (count := getattr(config, f"{switch}_num_layers")) is not None:
            turn = turn_to_recompute(config, index, vp_stage)
            if not 0 <= turn - (config.recompute_num_layers or 0) < count:
                config = copy.copy(config)
                setattr(config, switch, False)
    count = config.moe_zero_memory_num_layers
    if count is not None and turn_to_recompute(config, index, vp_stage, by_rank=True) >= count:
        config = copy.copy(config)
        config.moe_zero_memory = "disable"
    return config


def config_of_chunk(block: Any) -> Any:
    """With a virtual stage's share of a `recompute_num_layers` that counts for the whole rank."""
    config = block.config
    if config.virtual_pipeline_model_parallel_size and config.enable_recompute_layers_per_pp_rank:
        config = copy.copy(config)
        turns = (turn_to_recompute(config, n, block.vp_stage) for n in range(len(block.layers)))
        config.recompute_num_layers = sum(turn < config.recompute_num_layers for turn in turns)
    return config


class EarlyCheckpoint(torch.autograd.Function):
    """A checkpoint that joins `waiting`, so that `recompute` can run before its backward."""

    @staticmethod
    def forward(ctx: Any, waiting: list, function: Callable, *inputs: Any) -> Any:
        ctx.function, ctx.states, ctx.graph = function, random._get_all_rng_states(), None
        ctx.save_for_backward(*inputs)
        waiting.append(ctx)
        return function(*inputs)

    @staticmethod
    def recompute(ctx: Any) -> None:
        inputs: Any = detach_variable(ctx.saved_tensors)
        # An input that `CheckpointWithoutOutput` has dropped comes back only during backward.
        if ctx.graph or any(
            x is not None and x.numel() > x.untyped_storage().size() == 0 for x in inputs
        ):
            return
        with random._fork_rng(), torch.enable_grad():
            random._set_all_rng_states(*ctx.states)
            ctx.graph = inputs, _as_tuple(ctx.function(*inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        EarlyCheckpoint.recompute(ctx)
        (inputs, outputs), ctx.graph = ctx.graph, None
        used = [n for n, x in enumerate(outputs) if isinstance(x, Tensor) and x.requires_grad]
        torch.autograd.backward([outputs[n] for n in used], [grads[n] for n in used])
        return None, None, *(None if x is None else x.grad for x in inputs)


class CheckpointWithoutOutput:
    """Has the interface of Megatron's `CheckpointWithoutOutput`.

    The function runs under ordinary autograd, so every gradient flows as it would without this.
    Only the output's bytes are dropped. The function must not draw random numbers.
    """

    def __init__(self) -> None:
        self.pending: tuple[Callable, tuple, tuple[Tensor, ...]] | None = None

    def checkpoint(self, function: Callable, *inputs: Any) -> Any:
        result = function(*inputs)
        self.pending = (function, inputs, _as_tuple(result))
        return result

    def discard_output_and_register_recompute(self, hook_tensor: Tensor) -> None:
        """`hook_tensor` is downstream of every use of the output: its gradient arrives first."""
        assert self.pending is not None
        (function, inputs, outputs), self.pending = self.pending, None
        if not hook_tensor.requires_grad:
            return
        needed = [x.untyped_storage() for x in (*inputs, hook_tensor) if isinstance(x, Tensor)]
        dropped = {}
        for index, output in enumerate(outputs):
            storage = output.untyped_storage()
            # A view may share bytes with something that the function will not write again.
            if storage.nbytes() == output.nbytes and not any(storage is s for s in needed):
                # `data` has its own version counter, so autograd will accept the refill.
                dropped[index] = output.data
                storage.resize_(0)
        job = [(function, inputs, dropped)]

        def refill(_: Tensor) -> None:
            # Popped, since the hook lives as long as the graph and must not keep the bytes.
            if job:
                function, inputs, dropped = job.pop()
                with torch.no_grad():
                    again = _as_tuple(function(*inputs))
                for index, output in dropped.items():
                    output.untyped_storage().resize_(output.nbytes)
                    output.copy_(again[index])

        hook_tensor.register_hook(refill)


def through(consume: Callable, function: Callable, *inputs: Any, discards: bool) -> Any:
    """`consume(function(*inputs))`, a sequence. `discards` drops what lies between the two."""
    if not discards:
        return consume(function(*inputs))
    discarded = CheckpointWithoutOutput()
    outputs = consume(discarded.checkpoint(function, *inputs))
    discarded.discard_output_and_register_recompute(outputs[0])
    return outputs


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)
