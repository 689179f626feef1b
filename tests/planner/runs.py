"""Plans, and the same figures measured on a real launch."""

import contextlib
import io
import json
import traceback
from collections import Counter

import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.pipeline_parallel import schedules
from megatron.training import training
from torch.utils._pytree import tree_leaves

from benchmarks.storage import StorageTracker
from mindspeed_adapter import cli
from mindspeed_adapter.optim.remainders import split_of
from mindspeed_adapter.patching.swap import swapped
from tests.support.ranks import run_ranks
from tests.support.training import run_launcher, words


def commands(*lines):
    """The status, stdout and stderr of `plan` with each line of arguments."""
    return run_ranks(1, _run_commands, [words(*line) for line in lines]).results[0]


def plans(*jobs):
    """Each job is a world size, and then flags."""
    results = commands(*([f"--json --world-size {size} --", *flags] for size, *flags in jobs))
    assert all(status == 0 for status, _, _ in results), results
    return [json.loads(out) for _, out, _ in results]


def _run_commands(lines):
    results = []
    for line in lines:
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = cli.main(["plan", *line])
        results.append((status, out.getvalue(), err.getvalue()))
    return results


class Meter(StorageTracker):
    """Also counts the bytes that a rank would send if its collectives ran round a ring."""

    def __init__(self):
        super().__init__()
        self.sent, self.is_on, self.uses = Counter(), False, set()

    @property
    def live(self):
        return super().live if self.is_on else 0  # Summing is slow, and start-up needs none.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "c10d":
            return super().__torch_dispatch__(func, types, args, kwargs)
        boxed = args[[each.name for each in func._schema.arguments].index("process_group")]
        group = dist.ProcessGroup.unbox(boxed)
        name = func.overloadpacket.__name__
        ranks = dist.get_process_group_ranks(group)
        is_single = name in ("send", "recv_") and not _is_batched()
        ranks = sorted((dist.get_rank(), ranks[args[2]])) if is_single else ranks
        self.uses.add((group.group_desc, tuple(ranks), is_single))
        is_report = (
            name == "broadcast_" and args[0][0].dtype == torch.uint8
        )  # Pickled, for the log.
        if self.is_on and not is_report:
            # Two stages send one way over the world's group, so that both ways can overlap.
            is_between_stages = name == "send" and group is dist.group.WORLD
            self.sent["pipeline" if is_between_stages else _kind(group)] += _sent(name, args, group)
        return func(*args, **(kwargs or {}))


def _is_batched():
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "batch_isend_irecv" for frame, _ in frames)


def _kind(group):
    groups = {
        "tensor": [mpu.get_tensor_model_parallel_group()],
        "pipeline": [mpu.get_pipeline_model_parallel_group(), mpu.get_embedding_group(False)],
        "context": [mpu.get_context_parallel_group()],
        "data": [mpu.get_data_parallel_group(True), mpu.get_expert_data_parallel_group()],
        "expert": [
            mpu.get_expert_model_parallel_group(),
            mpu.get_expert_tensor_parallel_group(),
            mpu.get_expert_tensor_and_model_parallel_group(),
        ],
    }
    return next((kind for kind, each in groups.items() if group in each), "other")


def _sent(name, args, group):
    def size(value):
        return sum(x.nbytes for x in tree_leaves(value))

    if name in ("recv_", "barrier"):
        return 0
    if name in ("send", "broadcast_"):
        return size(args[0])
    if name.startswith("allreduce"):
        return 2 * (size(args[0]) - size(args[0]) / group.size())
    if name == "alltoall_base_":
        rows, splits = args[1], args[4]
        own = splits[group.rank()] if splits else len(rows) // group.size()
        return size(rows) - size(rows[:own])
    assert "allgather" in name or "reduce_scatter" in name, name
    return abs(size(args[0]) - size(args[1]))


def measure(world_size, *flags):
    """The second step of each stage's first rank."""
    ranks = run_ranks(world_size, _measure, words(*flags)).results
    return [found for found in ranks if found]


def _measure(flags):
    meter, found = Meter(), {}
    train_step, backward_step = training.train_step, schedules.backward_step

    def backward(*args):
        found["held"] = max(found.get("held", 0), meter.live)
        return backward_step(*args)

    def step(forward, data, model, optimizer, *args, iteration, **kwargs):
        is_first = 0 in dist.get_process_group_ranks(mpu.get_pipeline_model_parallel_group())
        meter.is_on = iteration == 1 and is_first
        result = train_step(forward, data, model, optimizer, *args, iteration=iteration, **kwargs)
        if meter.is_on:
            optimizer.zero_grad()
            parameters = [p for chunk in model for p in chunk.parameters()]
            found["weights"] = _held(parameters)
            found["gradients"] = _held(p.main_grad for p in parameters if p.requires_grad)
            found["optimizer"] = _held([*parameters, *_state(optimizer)]) - found["weights"]
            found["activations"] = found.pop("held") - meter.live
            found["total"], found["sent"] = meter.peak, meter.sent
        meter.is_on = False
        return result

    with (
        meter,
        swapped(training, train_step=step, load_checkpoint=lambda *args, **kwargs: (0, 0)),
        swapped(schedules, backward_step=backward),
    ):
        run_launcher(flags)
    found["communicators"] = sorted(meter.uses)
    return found if "total" in found else None


def _state(optimizer):
    for each in optimizer.chained_optimizers:
        for master, state in each.optimizer.state.items():
            yield split.remainder if (split := split_of(master)) else master
            yield from state.values()


def _held(tensors):
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )
