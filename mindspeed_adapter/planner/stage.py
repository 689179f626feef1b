"""One step of one pipeline stage's first rank: Megatron's own model, buffers and optimizer."""

import os
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.pipeline_parallel import schedules
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import get_tokenizer, training
from megatron.training.training import setup_model_and_optimizer
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.lora import model as lora
from mindspeed_adapter.ops import attention_blocks, ssd_chunks
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.planner.communicators import Communicator, configured_buffer, opened
from mindspeed_adapter.planner.fake_tensors import FakeTensorMode
from mindspeed_adapter.planner.flags import validate
from mindspeed_adapter.planner.traffic import Traffic
from mindspeed_adapter.platforms import devices
from mindspeed_adapter.training import gpt
from mindspeed_adapter.training.schedule import schedule_of


@dataclass(eq=False)
class Stage:
    """Bytes are one rank's. Parameters are the whole stage's, each counted once in the job."""

    args: Namespace
    groups: dict[str, list[list[int]]]
    micro_batches: int
    layers: int = 0
    in_flight: int = 0
    notes: list[str] = field(default_factory=list)
    lora_names: set[str] = field(default_factory=set)
    parameters: Counter[str] = field(default_factory=Counter)
    memory: dict[str, int] = field(default_factory=dict)
    host_memory: dict[str, int] = field(default_factory=dict)
    sent: Counter[tuple[str, str]] = field(default_factory=Counter)
    communicators: list[Communicator] = field(default_factory=list)

    @property
    def peak(self) -> int:
        return sum(self.memory.values())


def trace(words: list[str], world_size: int, index: int) -> Stage:
    """`index` may count from the end. It sets Megatron's globals, so give it its own process."""
    os.environ.update(WORLD_SIZE=str(world_size), RANK="0", LOCAL_RANK="0")
    args = validate(words)
    config, initialize = gpt.configure(args)
    groups, buffers = _join_fake_job(args, index, initialize)
    if not getattr(args, "hf_origin", None):
        args.vocab_size = get_tokenizer().vocab_size
    stage = Stage(args, groups, get_num_microbatches())
    traffic = Traffic()
    with traffic.memory, _shortcuts(traffic.memory):
        chunks, optimizer, _ = setup_model_and_optimizer(
            ModelType.encoder_or_decoder,
            cfg_container=config,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        _step(stage, chunks, optimizer, traffic)
        _log(args, chunks, traffic)
    stage.communicators = opened(traffic.used, buffers, get_model_config(chunks[0]))
    stage.memory["hccl"] = sum(each.size for each in stage.communicators)
    stage.layers = sum(len(model.decoder.layers) for model in unwrap_model(chunks))
    stage.parameters, stage.lora_names = _count_parameters(chunks), lora._seen
    return stage


def _join_fake_job(
    args: Namespace, index: int, initialize: Callable
) -> tuple[dict[str, list[list[int]]], dict]:
    """Returns the job's groups by Megatron's name for their kind, and their `hccl_buffer_size`."""
    groups, buffers, create = defaultdict(list), {}, mpu.create_group

    def create_fake(ranks: list[int], *more: Any, group_desc: str, **options: Any) -> Any:
        groups[group_desc].append(list(ranks))
        group = create(ranks, group_desc=group_desc)
        buffers[group] = options.get("pg_options")
        return group

    stages = args.pipeline_model_parallel_size
    stride = (
        args.world_size // stages // (args.data_parallel_size if args.use_tp_pp_dp_mapping else 1)
    )
    rank = index % stages * stride
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=args.world_size)
    with swapped(mpu, create_group=create_fake, get_nccl_options=configured_buffer):
        initialize()
    # Deterministic routing marks its choice in floats, which are not computed here.
    torch.use_deterministic_algorithms(False)
    return dict(groups), buffers


@contextmanager
def _shortcuts(memory: FakeTensorMode) -> Iterator[None]:
    scores, translate = attention_blocks.Plan.scores, devices.translate_factory_options

    def place(options: dict[str, Any]) -> None:
        memory.note_placement(options)
        translate(options)

    def last_blocks(plan: Any, q: Tensor, k: Tensor) -> Any:
        """They see the most keys, so the others cost time and set no peak."""
        return scores(plan, q[:, :, -2 * attention_blocks.BLOCK :], k)

    with (
        swapped(attention_blocks.Plan, scores=last_blocks),
        swapped(devices, translate_factory_options=place),
        swapped(ssd_chunks, ENTRIES_ON_CPU=ssd_chunks.ENTRIES_ON_DEVICE),
        swapped(torch.UntypedStorage, resize_=lambda storage, size: memory.resize(storage, size)),
        swapped(lora, _check_targets=lambda *args: None),  # It needs the names of every stage.
    ):
        yield


def _step(stage: Stage, chunks: list, optimizer: Any, traffic: Traffic) -> None:
    """One micro-batch passes through each virtual stage. The schedule says how many overlap."""
    memory = traffic.memory
    if optimizer is None:
        raise AdapterError("A plan is of a training step. Remove --skip-train.")
    optimizer.step()  # Its state is made at the first.
    optimizer.zero_grad()
    parameters = [p for chunk in chunks for p in chunk.parameters()]
    weights = _bytes(memory, parameters)
    gradients = _bytes(memory, (p.main_grad for p in parameters if p.requires_grad))
    caches = _bytes(memory, (x for model in unwrap_model(chunks) for x in model.buffers()))
    resident, on_host = memory.device.live - caches, memory.host.live
    for chunk in chunks:
        chunk.zero_grad_buffer()

    traffic.sent.clear()
    kept, swapped_out, working = zip(
        *(_pass(stage, chunk, traffic) for chunk in chunks), strict=True
    )
    # DualPipeV has about one message arriving and one leaving for each that a micro-batch sends.
    in_transit = 2 * traffic.sent["pipeline", "send"] * bool(stage.args.schedules_method)
    for key in traffic.sent:  # Gradients and weights are sent once, however they are overlapped.
        traffic.sent[key] *= 1 if key[0] == "data" else stage.micro_batches
    between_steps = memory.device.peak = memory.device.live
    count = torch.ones((), dtype=torch.int) if stage.args.calculate_per_token_loss else None
    finalize_model_grads(chunks, count)
    optimizer.step()

    states = list(_in_flight(stage.micro_batches, get_model_config(chunks[0])))
    held, offloaded = (
        [sum(sizes[chunk] * count for chunk, count in state.items()) for state, _ in states]
        for sizes in (kept, swapped_out)
    )
    held = [each + in_transit for each in held]
    peak = max(each + working[chunk] for each, (_, chunk) in zip(held, states, strict=True))
    peak = between_steps + max(peak, memory.device.peak - between_steps)
    stage.in_flight, stage.sent = max(state.total() for state, _ in states), +traffic.sent
    stage.memory = {
        "weights": weights,
        "gradients": gradients,
        "optimizer": resident - weights - gradients,
        "activations": max(held),
        "working": peak - resident - max(held),
    }
    stage.host_memory = {"optimizer": on_host, "activations": max(offloaded)}


def _log(args: Namespace, chunks: list, traffic: Traffic) -> None:
    """A step's statistics are a few scalars, but some groups carry nothing else."""
    if mpu.is_pipeline_last_stage():  # The loss.
        traffic.used[mpu.get_data_parallel_group(with_context_parallel=True)] = None
    if args.log_params_norm:
        training.calc_params_l2_norm(chunks)
    with swapped(args, log_interval=2):  # Iteration 1 then reduces everything, and prints nothing.
        training.training_log(
            *({}, {}, args.lr, 1, 1.0, False, 0, None, None, None, None),
            pg_collection=unwrap_model(chunks[0]).pg_collection,
        )


def _pass(stage: Stage, chunk: Any, traffic: Traffic) -> tuple[int, int, int]:
    """The bytes kept for backward, on the device and on the host, and the most added to those."""
    args, memory, model, config = stage.args, traffic.memory, unwrap_model(chunk), chunk.config
    slices = args.context_parallel_size * (
        config.sequence_parallel * config.tensor_model_parallel_size or 1
    )
    shape = [args.seq_length // slices, args.micro_batch_size, args.hidden_size]
    if args.dataloader_inter_document_masking:
        shape[:2] = shape[0] * shape[1], 1
    memory.device.peak = memory.device.live
    received = None
    if not model.pre_process:
        received = torch.empty(shape, dtype=config.pipeline_dtype, requires_grad=True)
    output, _ = schedules.forward_step(
        *(gpt.forward_step, _samples(args), chunk, stage.micro_batches, received, [], config),
        cp_group_size=args.context_parallel_size,
        vp_stage=model.vp_stage,
        is_last_stage=model.post_process,
    )
    sent = 0 if received is None else received.nbytes
    output = output if model.post_process else output.to(config.pipeline_dtype)
    # Detached, or its graph would keep the input, which would then not count as kept for backward.
    like = None if model.post_process else output.detach().to("meta")
    if like is not None:
        sent += output.nbytes
        schedules.deallocate_output_tensor(output, config.deallocate_pipeline_outputs)
    is_turn = config.schedules_method and mpu.is_pipeline_last_stage()  # One end stays on the rank.
    traffic.sent["pipeline", "send"] += sent // 2 if is_turn else sent
    after_forward = {block: block.size for block in memory.blocks.values()}
    gradient = None if like is None else torch.empty(like.shape, dtype=like.dtype)
    with swapped(
        config, deallocate_pipeline_outputs=config.deallocate_pipeline_outputs and like is not None
    ):
        schedules.backward_step(received, output, gradient, config)
    model.set_input_tensor([None])
    del received, output, gradient
    kept, offloaded = (
        sum(size for block, size in after_forward.items() if block.pool is pool and not block.size)
        for pool in (memory.device, memory.host)
    )
    return kept, offloaded, memory.device.peak - memory.device.live - kept


def _samples(args: Namespace) -> Iterator[dict[str, Tensor]]:
    """Batches as the loaders give them. Each sample is one document of the full length."""
    size, length = args.micro_batch_size, args.seq_length
    while True:
        sample = {x: torch.zeros(size, length, dtype=torch.long) for x in ("tokens", "labels")}
        sample["position_ids"] = torch.arange(length).repeat(size, 1)
        sample["loss_mask"] = torch.ones(size, length)
        sample["cu_seqlens"] = torch.arange(length + 1).clamp(max=1).repeat(size, 1).int() * length
        if args.is_instruction_dataset:
            sample["length"] = torch.tensor(length)
        elif args.create_attention_mask_in_dataloader:
            sample["attention_mask"] = torch.zeros(size, 1, length, length, dtype=torch.bool)
        yield sample


def _in_flight(micro_batches: int, config: Any) -> Iterator[tuple[Counter[int], int]]:
    """At each pass: the micro-batches that each chunk holds, and the chunk that runs."""
    schedule, held = schedule_of(config, micro_batches), Counter[int]()
    for action in chain(*schedule.steps(mpu.get_pipeline_model_parallel_rank())):
        chunk = action.stage // schedule.ranks
        held[chunk] += action.kind == "F"
        yield held.copy(), chunk
        held[chunk] -= action.kind in "BI"


def _bytes(memory: FakeTensorMode, tensors: Iterable[Tensor]) -> int:
    blocks = {memory.blocks.get(id(x.untyped_storage())) for x in tensors}
    return sum(block.size for block in blocks if block)


def _count_parameters(chunks: list) -> Counter[str]:
    counts: Counter[str] = Counter()
    for chunk in chunks:
        config = chunk.config
        for name, parameter in chunk.named_parameters():
            if getattr(parameter, "shared", False):  # A copy of the first stage's embedding.
                continue
            count, slices = parameter.numel(), config.tensor_model_parallel_size
            if ".experts." in name:
                count *= config.expert_model_parallel_size
                slices = config.expert_tensor_parallel_size
            count *= slices if parameter.tensor_model_parallel else 1
            counts["total"] += count
            counts["trainable"] += count * parameter.requires_grad
            counts["multi_token_prediction"] += count * (".mtp." in name)
    return counts
