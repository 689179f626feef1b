"""The check of stream order, and that it misses no wait of an overlapped feature."""

import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mindspeed_adapter.patching import wrap
from tests.npu import jobs
from tests.npu.jobs import COMMON, EP2, GROUPED, LLAMA, MOE, OFFLOAD, TP2
from tests.support.npu import StreamOrderError, logged, run_on_npu
from tests.support.npu.device import DEVICE, Device
from tests.support.training import run_launcher, words


def aside(work):
    """Run `work` on a new stream that has waited for the present one, and return that stream."""
    (side := torch.npu.Stream()).wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        work()
    return side


def read_after_write(x, is_safe):
    side = aside(x[:, 1].zero_)
    x[:, 0].sum()  # Its bytes lie between the written ones.
    if is_safe:
        torch.npu.current_stream().wait_stream(side)
    x[2].sum()


def write_after_read(x, is_safe):
    event = aside(x.sum).record_event()
    x.sum()
    if is_safe:
        event.wait()
    x[3, 3:].zero_()


def free_during_read(x, is_safe):
    other = x + 1
    side = aside(other.sum)
    if is_safe:
        other.record_stream(side)


def write_before_last_owner(x, is_safe):
    side = aside(lambda: None)
    x.sum()
    fresh = torch.empty_like(x)
    if is_safe:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        fresh.zero_()
    side.synchronize()


def read_during_collective(x, is_safe):
    dist.init_process_group("hccl")
    work = dist.all_reduce(x[:2], async_op=True)
    x[2:].zero_()
    if is_safe:
        work.wait()
    x[1].sum()


def read_on_host(x, is_safe):
    host = x.to("cpu", non_blocking=True)
    if is_safe:
        torch.npu.synchronize()
    host.sum()


def write_on_host(x, is_safe):
    host = torch.ones(4, 4).pin_memory()
    x.copy_(host, non_blocking=True)
    if is_safe:
        torch.npu.current_stream().record_event().synchronize()
    host.zero_()


@pytest.mark.npu
@pytest.mark.parametrize(
    "case",
    [
        read_after_write,
        write_after_read,
        free_during_read,
        write_before_last_owner,
        read_during_collective,
        read_on_host,
        write_on_host,
    ],
)
@pytest.mark.parametrize("is_safe", [True, False])
def test_it_fails_without_the_wait_and_only_then(case, is_safe):
    x = torch.ones(4, 4, device="npu")
    with nullcontext() if is_safe else pytest.raises(StreamOrderError), logged():
        case(x, is_safe)
    torch.npu.synchronize()


@pytest.mark.npu
def test_numpy_sees_a_copy_only_after_the_wait():
    array = torch.arange(2, device="npu").to("cpu", non_blocking=True).numpy()
    assert array.tolist() == [-1, -1]
    torch.npu.synchronize()
    assert array.tolist() == [0, 1]


class Waits:
    """Finds the waits that one file's code makes, and leaves out one of them in each later step.

    A wait is known by the functions and lines of that file that led to it.
    """

    def __init__(self, file):
        self.file, self.dropped, self.left, self.caught = file, None, [], {}
        npu = torch.npu
        owners = {dist.Work: "wait", npu.Stream: "wait_event", npu.Event: "synchronize"}
        for owner, name in (*owners.items(), (npu.Stream, "synchronize"), (npu, "synchronize")):
            self.watch(owner, name)

    def watch(self, owner, name):
        original = getattr(owner, name)

        def wait(*args, **kwargs):
            path, frame = [], sys._getframe(1)
            is_gloos = frame.f_globals["__name__"].startswith("tests.support.npu")
            while frame and not is_gloos:
                if frame.f_code.co_filename.endswith(self.file):
                    path.append((frame.f_code.co_name, frame.f_lineno))
                frame = frame.f_back
            if path and tuple(path) == self.dropped:
                return DEVICE.finish(*DEVICE.in_flight)  # The values stay right.
            if path and tuple(path) not in (*self.left, *self.caught):
                self.left.append(tuple(path))
            return original(*args, **kwargs)

        setattr(owner, name, wait)

    def next_step(self):
        """Returns whether there is a wait left to try."""
        DEVICE.catch_up()
        problems, DEVICE.order.problems = DEVICE.order.problems, []
        if self.dropped:
            self.caught[self.dropped] = bool(problems)
        else:
            assert not problems
        torch.npu.synchronize()
        self.dropped = self.left.pop() if self.left else None
        return self.dropped


def drop_each_wait(flags, file):
    waits = Waits(file)

    @wrap("megatron.training.training:checkpoint_and_decide_exit", reason="A step's end.")
    def end_step(original, *args, **kwargs):
        return original(*args, **kwargs) or not waits.next_step()

    @wrap("mindspeed_adapter.checkpoints.writer:ShardWriter.start", reason="Early.")
    def write_at_once(original, self, *args):
        original(self, *args)
        self.thread.join()

    @wrap("mindspeed_adapter.optim.adam:FusedAdam.step", reason="As a checkpoint would.")
    def read_state(original, self, *args):
        original(self, *args)
        for state in self.state.values():
            state["exp_avg"].sum()

    with mock.patch.object(Device, "check", lambda device, **_: device.catch_up()):
        run_launcher(flags)
    return waits.caught


SWAPPED = "--bf16 --use-distributed-optimizer --swap-optimizer"
CP3 = "--context-parallel-size 3 --seq-length 12"
# The ranks, the flags, the file that waits, and how many waits it has.
FEATURES = {
    "MoE overlap": (2, f"{MOE} {EP2} {GROUPED} --moe-alltoall-overlap-comm", "round_trip.py", 4),
    "ring": (3, f"{LLAMA} {CP3}", "ring.py", 4),
    "all-gather": (3, f"{LLAMA} {CP3} --context-parallel-algo kvallgather_cp_algo", "ring.py", 3),
    "Mamba's states": (2, f"{jobs.MAMBA} {jobs.CP2}", "state_passing.py", 3),
    "TP overlap": (2, f"{LLAMA} {TP2} --use-ascend-coc", "overlapped_linear.py", 5),
    "swapped optimizer": (1, f"{LLAMA} {SWAPPED}", "precision_aware.py", 5),
    "offloaded optimizer": (1, f"{LLAMA} --bf16 {OFFLOAD}", "precision_aware.py", 4),
    "swapped attention": (1, f"{LLAMA} --swap-attention", "layers/swap.py", 4),
    "background save": (1, f"{LLAMA} --async-save --save-interval 1", "checkpoints/writer.py", 5),
}


# These test the check. With every wait in, `test_training` runs each feature under it.
@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_every_wait_of_a_feature_is_missed_when_it_is_left_out(feature, data_flags, tmp_path):
    ranks, flags, file, count = FEATURES[feature]
    save = ["--save", tmp_path] * ("--async-save" in flags)
    flags = words(COMMON, data_flags, flags, save, "--micro-batch-size 1 --train-iters 20")
    found = run_on_npu(ranks, drop_each_wait, flags, file).results
    # One rank is enough to fail a job. The first has no use for the others' Mamba states.
    assert [any(caught[wait] for caught in found) for wait in found[0]] == [True] * count, found
