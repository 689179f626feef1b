"""Running a `Schedule` in place of Megatron's, on Megatron's own forward and backward steps."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.pipeline_parallel import schedules as upstream
from megatron.core.tensor_parallel import random
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from megatron.core.utils import get_model_config, unwrap_model
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mindspeed_adapter.layers import recompute
from mindspeed_adapter.ops.deferred import Work, deferring
from mindspeed_adapter.parallel.schedules import Action, Message, Schedule
from mindspeed_adapter.parallel.turns import take_turns
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.platforms.devices import default_device, upload

SENDS_IN_FLIGHT = 2  # Those of one step.
_program, _recomputed = lru_cache(8)(Schedule.program), lru_cache(8)(Schedule.recomputed)


class VLayout(PipelineParallelLayerLayout):
    """The second half of the stages comes back along the ranks."""

    layout: list

    def __init__(self, layout: Any, ranks: int) -> None:
        super().__init__(layout, ranks)
        self.stages = [row[chunk] for chunk in range(2) for row in self.layout]
        self.layout = [[self.stages[rank], self.stages[-1 - rank]] for rank in range(ranks)]

    def get_layer_offset(
        self, layer_type: Any = LayerType.decoder, vp_stage: Any = None, pp_rank: Any = None
    ) -> int:
        rank = mpu.get_pipeline_model_parallel_rank() if pp_rank is None else pp_rank
        return sum(
            stage.count(layer_type) for stage in self.stages[: -1 - rank if vp_stage else rank]
        )


def schedule_of(config: Any, microbatches: int, forward_only: bool = False) -> Schedule:
    has_experts_afar = config.moe_alltoall_overlap_comm and config.expert_model_parallel_size > 1
    return Schedule(
        config.pipeline_model_parallel_size,
        microbatches,
        chunks=config.virtual_pipeline_model_parallel_size or 1,
        group=0 if config.schedules_method else config.microbatch_group_size_per_vp_stage,
        splits=config.dualpipev_dw_detach,
        overlaps=config.moe_fb_overlap and has_experts_afar,
        forward_only=forward_only,
    )


class Link:
    """A rank's tensors on their way between stages, by the names that `Action` gives them."""

    def __init__(self, group: Any, config: Any) -> None:
        self.group, self.config = group, config
        self.tensors: dict[tuple, tuple[Tensor, Any]] = {}
        self.shapes: dict[tuple[int, int], list[int]] = {}
        self.sending: deque[tuple[Tensor, Any]] = deque()

    def post(self, message: Message) -> None:
        """A shape goes before the first of the messages that share it.

        Each cut between stages has its own: prediction lengthens a tensor, and streams widen it.
        """
        (is_gradient, stage, microbatch), source, target = message
        # A communicator carries one message at a time, so each direction has its own.
        group = self.group if source < target else dist.group.WORLD
        is_sent, device = source == self.group.rank(), default_device()
        peer = dist.get_global_rank(self.group, target if is_sent else source)
        key = stage + is_gradient, microbatch * self.config.variable_seq_lengths
        if is_sent:
            tensor = self.take(message.name).contiguous()
            shape = [] if key in self.shapes else [upload(torch.tensor(tensor.shape), device)]
            self.shapes[key] = list(tensor.shape)
            self.sending += ((each, dist.isend(each, peer, group)) for each in (*shape, tensor))
            return self.settle(SENDS_IN_FLIGHT)
        if key not in self.shapes:
            dist.recv(sizes := torch.empty(3, dtype=torch.long, device=device), peer, group)
            self.shapes[key] = sizes.tolist()
        tensor = torch.empty(self.shapes[key], dtype=self.config.pipeline_dtype, device=device)
        self.tensors[message.name] = tensor, dist.irecv(tensor, peer, group)

    def take(self, name: tuple) -> Any:
        """None for the model's input and the loss's gradient."""
        tensor, work = self.tensors.pop(name, (None, None))
        if work is not None:
            work.wait()
        return tensor

    def settle(self, left: int = 0) -> None:
        while len(self.sending) > left:
            self.sending[0][1].wait()
            self.sending.popleft()


class Run:
    """One call of the schedule on one rank. It takes the arguments of Megatron's."""

    def __init__(
        self,
        model: Any,
        forward_step_func: Callable,
        data_iterator: Any,
        num_microbatches: int,
        forward_only: bool = False,
        collect_non_loss_data: bool = False,
        first_val_step: bool | None = None,
        pg_collection: Any = None,
        force_all_reduce: bool | None = False,
        **shapes_and_links: Any,
    ) -> None:
        self.force_all_reduce = force_all_reduce
        self.chunks = model if isinstance(model, list) else [model]
        self.samples = data_iterator if isinstance(data_iterator, list) else [data_iterator]
        self.config = get_model_config(self.chunks[0])
        self.groups = pg_collection or upstream._build_default_pg_collection()
        self.function, self.collects = forward_step_func, collect_non_loss_data
        self.is_first = partial(upstream.check_first_val_step, first_val_step, forward_only)
        self.schedule = schedule_of(self.config, num_microbatches, forward_only)
        self.rank, self.link = self.groups.pp.rank(), Link(self.groups.pp, self.config)
        self.stages = self.schedule.stages(self.rank)
        self.reports: list = []
        self.tokens = torch.zeros((), dtype=torch.int, device=default_device())
        # By stage and micro-batch: the input, the output and the checkpoints of a forward pass.
        self.passes: dict[tuple, tuple[Any, Tensor, list]] = {}
        self.deferred: dict[tuple, Work] = {}
        self.finished = [0] * len(self.chunks)

    def __call__(self) -> list:
        config, trains = self.config, not self.schedule.forward_only
        if config.timers is not None:
            config.timers("forward-backward", log_level=1).start(config.barrier_with_L1_time)
        with ExitStack() as stack:
            # A hook cannot know that a weight's gradient is still to come, so `finish` reduces.
            for chunk in self.chunks if config.no_sync_func else ():
                stack.enter_context(chunk.no_sync())
            for item in _program(self.schedule, self.rank, not config.variable_seq_lengths):
                if isinstance(item, Message):
                    self.link.post(item)
                elif len(item) == 2:
                    forward = partial(self.forward, item[0])
                    take_turns(forward, partial(self.backward, item[1]), _own_random_state)
                else:
                    {"F": self.forward, "W": self.finish}.get(item[0].kind, self.backward)(item[0])
        self.link.settle()
        if config.schedules_method:
            self.hand_over()
        if trains and config.finalize_model_grads_func is not None:
            config.finalize_model_grads_func(
                self.chunks,
                self.tokens if config.calculate_per_token_loss else None,
                pg_collection=self.groups,
                force_all_reduce=self.force_all_reduce,
            )
            self.sum_embedding_gradients()
        if config.timers is not None:
            config.timers("forward-backward").stop()
        return self.reports

    def forward(self, action: Action) -> None:
        config, index, checkpoints = self.config, self.stages.index(action.stage), list[Any]()
        model, trains = unwrap_model(self.chunks[index]), not self.schedule.forward_only
        if trains and config.param_sync_func and not action.microbatch:
            for chunk in self.chunks[index + bool(index) : index + 2]:  # One chunk ahead.
                chunk.start_param_sync()
        received = self.link.take(action.input)
        with ExitStack() as stack:
            if trains and (config.recompute_in_advance or config.recompute_in_bubble):
                stack.enter_context(self.checkpointing(action, model, checkpoints))
            output, tokens = upstream.forward_step(
                self.function,
                self.samples[index],
                self.chunks[index],
                self.schedule.microbatches,
                received if received is None else received.requires_grad_(),
                self.reports,
                config,
                cp_group_size=self.groups.cp.size(),
                collect_non_loss_data=self.collects,
                is_first_microbatch=self.is_first(action.microbatch == 0),
                current_microbatch=action.microbatch,
                vp_stage=model.vp_stage,
                is_last_stage=model.post_process,
            )
        model.set_input_tensor([None])  # It would keep the input and its gradient past backward.
        if model.post_process:
            self.tokens += tokens
        else:
            output = output.to(config.pipeline_dtype)  # The last rank's wrapper has widened it.
            self.link.tensors[action.output] = output.detach(), None
            upstream.deallocate_output_tensor(output, config.deallocate_pipeline_outputs)
        if trains:
            self.passes[action[1:]] = received, output, checkpoints

    @contextmanager
    def checkpointing(self, action: Action, model: Any, checkpoints: list) -> Iterator[None]:
        config = model.decoder.config
        if config.recompute_in_bubble and action[1:] in _recomputed(self.schedule, self.rank):
            config = copy.copy(config)
            config.recompute_granularity, config.recompute_method = "full", "uniform"
            config.recompute_num_layers = len(model.decoder.layers)
        early = partial(recompute.EarlyCheckpoint.apply, checkpoints)
        # The last stage's backward follows at once, so there is nothing to gain by forgetting.
        token = recompute.checkpoint.set(_call if model.post_process else early)
        try:
            with swapped(model.decoder, config=config):
                yield
        finally:
            recompute.checkpoint.reset(token)

    def backward(self, action: Action) -> None:
        received, output, checkpoints = self.passes.pop(action[1:])
        while checkpoints:
            recompute.EarlyCheckpoint.recompute(checkpoints.pop())
        gradient = self.link.take(action.input)
        model = unwrap_model(self.chunks[self.stages.index(action.stage)])
        # Not the output layer's, which would keep the gradient of every logit.
        weights = model.decoder.parameters() if action.kind == "I" else ()
        with deferring(x for x in weights if x.requires_grad) as self.deferred[action[1:]]:
            gradient = upstream.backward_step(received, output, gradient, self.config)
        if received is not None:
            self.link.tensors[action.output] = gradient, None
        if action.kind == "B":
            self.finish(action)

    def finish(self, action: Action) -> None:
        work, index = self.deferred.pop(action[1:]), self.stages.index(action.stage)
        with torch.no_grad():
            while work:
                work.pop(0)()
        self.finished[index] += 1
        if self.config.no_sync_func and self.finished[index] == self.schedule.microbatches:
            self.chunks[index].start_grad_sync()

    def hand_over(self) -> None:
        """Megatron looks for the losses and the count of tokens on the last rank."""
        tracker = MTPLossLoggingHelper.tracker
        taken = {key: tracker.pop(key) for key in list(tracker) if self.rank == 0}
        predictions = {key: x for key, x in taken.items() if not key.endswith("_group")}
        found = [tree_map_only(Tensor, Tensor.cpu, (self.reports, self.tokens, predictions))]
        dist.broadcast_object_list(found, group=self.groups.pp, group_src=0)
        self.reports = []
        if self.rank == self.schedule.ranks - 1:
            to_device = partial(upload, device=default_device())
            self.reports, self.tokens, predictions = tree_map_only(Tensor, to_device, found[0])
            for key, x in predictions.items():
                tracker[key] = tracker.get(key, 0) + x if isinstance(x, Tensor) else x
            tracker["avg_group"] = self.groups.dp_cp

    def sum_embedding_gradients(self) -> None:
        """Megatron sums those of the copies over ranks, and here both are on the first."""
        first, *_, last = unwrap_model(self.chunks * 2)
        has_copy = first.share_embeddings_and_output_weights or self.config.mtp_num_layers
        if first.pre_process and last.post_process and has_copy:
            weight, twin = (x.shared_embedding_or_output_weight() for x in (first, last))
            if weight.requires_grad:
                twin.main_grad.copy_(weight.main_grad.add_(twin.main_grad))


def _call(function: Callable, *inputs: Any) -> Any:
    return function(*inputs)


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Recomputation rewinds the generators, and a forward pass may be inside a tracker's fork."""
    tracker = random.get_cuda_rng_tracker()
    name = tracker._current_state_name
    with random._fork_rng():
        yield
    tracker._current_state_name = name
