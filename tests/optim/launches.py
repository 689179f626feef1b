"""Several launches on the same ranks, and a side stream that is as late as it may be."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from mindspeed_adapter.parallel import staged
from mindspeed_adapter.patching import wrap
from mindspeed_adapter.platforms import cpu
from tests.optim.masters import same_bits
from tests.support.ranks import ON_CUDA
from tests.support.training import run_launcher


def state_of(chunks, optimizer):
    """Every weight, and the masters and moments that this rank would save."""
    found = [param.detach().clone() for chunk in chunks for param in chunk.parameters()]
    for each in optimizer.chained_optimizers:
        for param in each.model_param_group_index_map:
            tensors = each._get_main_param_and_optimizer_states(param)
            found += [tensors[key].detach().clone() for key in ("param", "exp_avg", "exp_avg_sq")]
    return found


def assert_same(left, right):
    assert [same_bits(*pair) for pair in zip(left, right, strict=True)] == [True] * len(left)


@contextmanager
def late_side_stream():
    """A copy that is queued on the side stream happens only when something waits for it."""
    queued, real = [], torch.Tensor.copy_

    def queue(target, source, non_blocking=False):
        if not non_blocking:
            return real(target, source)
        if ON_CUDA:  # Its streams are real, so it is enough to keep this one busy.
            queued.append([])
            torch.cuda._sleep(2_000_000)
            return real(target, source, True)
        queued.append([target, source])
        return target

    def run_up_to(count):
        for job in queued[:count]:
            if job:
                real(job.pop(0), job.pop())

    def record(stream):
        count = len(queued)
        return SimpleNamespace(synchronize=lambda: run_up_to(count))

    with (
        mock.patch.multiple(
            cpu.Stream,
            record_event=record,
            wait_event=lambda stream, event: event.synchronize(),
            synchronize=lambda stream: run_up_to(None),
        ),
        mock.patch.object(torch.Tensor, "copy_", queue),
    ):
        yield queued


def train_in_turn(launches):
    """What each launch ends with on this rank."""
    from megatron.core import parallel_state
    from megatron.training.training import destroy_global_state

    found = []
    staged.BUDGET = 2000  # Several pieces a bucket.

    @wrap("megatron.training.training:train", reason="A probe.")
    def end(original, *args, **kwargs):
        with late_side_stream() as copies:
            result, (chunks, optimizer) = original(*args, **kwargs), args[1:3]
        states = optimizer.chained_optimizers[0].optimizer.state.values()
        facts = SimpleNamespace(
            state=state_of(chunks, optimizer),
            dtypes={chunks[0].buffers[0].grad_dtype} | {state["exp_avg"].dtype for state in states},
            has_gloo=parallel_state._DATA_PARALLEL_GROUP_WITH_CP_GLOO is not None,
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
            copies=len(copies),
        )
        found.append(facts)
        return result

    for flags in launches:
        print("next launch")
        with mock.patch.object(torch.distributed, "destroy_process_group"):
            run_launcher(flags)
        destroy_global_state()
    return found
