"""Whatever ends a save, the tracker names a checkpoint that loads."""

import itertools
import os
import re
import resource
import shutil
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from mindspeed_adapter.checkpoints.folder import TRACKER
from mindspeed_adapter.patching import wrap
from tests.checkpoints.jobs import (
    DISTRIBUTED,
    DROPOUT,
    SIDE_FILES,
    assert_same_weights,
    entries,
    tracker,
    train_on_rank,
)
from tests.support.ranks import RankFailed, run_ranks
from tests.support.training import words

WRITE = "mindspeed_adapter.checkpoints.writer:ShardWriter.write_shards"
MODES = ["--ckpt-format torch", "--ckpt-format torch_dist", "--async-save"]
PRUNE = "--save-interval 2 --save-retain-interval 1000"


def iteration():
    from megatron.training import get_args

    return get_args().consumed_train_samples // get_args().global_batch_size


def stall_writer_until_step_4(folder):
    """The first write cannot start until the weights have changed twice."""
    trained = threading.Event()

    @wrap(WRITE, reason="A slow disk.")
    def stall(original, *args, **kwargs):
        assert trained.wait(30), "training waited for the writer"
        time.sleep(0.3)  # The last write outlasts the training loop.
        return original(*args, **kwargs)

    @wrap("megatron.training.training:train_step", reason="A probe.")
    def release(original, *args, **kwargs):
        result = original(*args, **kwargs)
        if kwargs["iteration"] == 3:
            assert entries(folder) == [".saving_iter_0000002"]
            trained.set()
        return result


@pytest.mark.parametrize("flags", ["", f"{DISTRIBUTED} --bf16"])
def test_async_save_holds_its_own_step_and_drains(train, tmp_path, flags):
    save = ["--async-save", "--save-interval", 2, "--save", tmp_path]
    whole = train(2, flags, DROPOUT, save, prepare=partial(stall_writer_until_step_4, tmp_path))
    assert (tracker(tmp_path), entries(tmp_path)) == ("4", ["iter_0000002", "iter_0000004"])
    assert_same_weights(train(2, flags, DROPOUT, "--load", tmp_path, "--ckpt-step 2"), whole)


def at_second_save(action):
    """On the last rank, once the first checkpoint is whole."""

    @wrap("megatron.training.checkpointing:get_rng_state", reason="A fault.")
    def act(original, *args, **kwargs):
        if os.environ["RANK"] == "1" and iteration() == 4:
            action()
        return original(*args, **kwargs)


def fill_the_disk():
    # The limit would apply to this rank's log too, so only files above its size fail.
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


def kill_the_writer():
    @wrap(WRITE, reason="A fault.")
    def die(original, *args, **kwargs):
        time.sleep(0.3)
        sys.exit()


def kill_the_rank():
    @wrap(WRITE, reason="A fault.")
    def die(original, *args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)


def exit_code_on_rank(flags, prepare):
    """The rank ends by itself: `run_ranks` sees no failure, so it stops no other."""
    import torch.distributed as dist

    with pytest.raises(SystemExit) as exit:
        train_on_rank(flags, prepare)
    dist.barrier()
    return exit.value.code


@pytest.mark.parametrize(
    ("mode", "fault", "cause"),
    [
        *((mode, fill_the_disk, "File too large") for mode in MODES),
        ("--async-save", kill_the_writer, "the writer died"),
    ],
)
def test_a_failed_write_ends_every_rank_and_prunes_nothing(train, tmp_path, mode, fault, cause):
    flags = words(train.flags, mode, PRUNE, "--pipeline-model-parallel-size 2 --save", tmp_path)
    outcome = run_ranks(2, exit_code_on_rank, flags, partial(at_second_save, fault), timeout=60)
    assert outcome.results == [1, 1]
    errors = [line for line in outcome.log.splitlines() if "mindspeed_adapter: error:" in line]
    assert len(errors) == 2
    assert all("rank 1: The checkpoint could not be saved" in e and cause in e for e in errors)
    assert outcome.log.count("successfully saved") == 1
    assert (tracker(tmp_path), entries(tmp_path)) == ("2", [".saving_iter_0000004", "iter_0000002"])


def outlive_rank_1(flags):
    """Rank 1 trains in a child, so that `run_ranks` does not see it die and stop rank 0."""
    if os.environ["RANK"] == "1":
        if (child := os.fork()) == 0:
            train_on_rank(flags, partial(at_second_save, kill_the_rank))
        return os.waitpid(child, 0)[1]
    return train_on_rank(flags)


@pytest.mark.releases
def test_a_dead_rank_ends_the_others(train, tmp_path):
    flags = words(train.flags, DISTRIBUTED, "--async-save", PRUNE, "--save", tmp_path)
    with pytest.raises(RankFailed, match=r"(?s)rank 0 failed.*Connection (closed|reset)"):
        run_ranks(2, outlive_rank_1, flags, timeout=60)
    assert tracker(tmp_path) == "2"


@pytest.mark.releases
def test_pruning_keeps_multiples_and_clears_abandoned_drafts(train, tmp_path):
    (tmp_path / ".saving_iter_0000009").mkdir()
    train(1, "--train-iters 5 --save-interval 1 --save-retain-interval 2 --save", tmp_path)
    assert entries(tmp_path) == ["iter_0000002", "iter_0000004", "iter_0000005"]


@pytest.mark.releases
def test_non_persistent_checkpoints_keep_the_newest(train, tmp_path):
    flags = ["--save", tmp_path, "--load", tmp_path, "--save-interval", 100, "--train-iters", 5]
    flags += words("--non-persistent-ckpt-type global --non-persistent-save-interval 2")
    whole = train(1, flags)
    assert entries(tmp_path / "non_persistent") == ["iter_0000004"]
    (tmp_path / "latest_checkpointed_iteration.txt").unlink()
    resumed = train(1, flags)
    assert list(resumed.losses) == [5]
    assert_same_weights(resumed, whole)


def on_file_operations(folder, action):
    """Call `action(number, event)` before each change that this rank makes under `folder`."""
    numbers = itertools.count()

    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        # `shutil.rmtree` names its files relative to an open folder.
        is_relative = event in ("os.remove", "os.rmdir") and args[1] != -1
        if (writes or changes) and (is_relative or str(args[0]).startswith(str(folder))):
            action(next(numbers), event)

    sys.addaudithook(hook)


def print_operations(folder):
    if os.environ["RANK"] == "0":
        on_file_operations(folder, lambda number, event: print(f"operation {number} {event}"))


def kill_before_operation(folder, moment):
    def kill(number, event):
        if number == moment:
            os.kill(os.getpid(), signal.SIGKILL)  # `run_ranks` then kills the other ranks.

    if os.environ["RANK"] == "0":
        on_file_operations(folder, kill)


@pytest.mark.parametrize(
    ("ranks", "mode", "moments"),
    [
        (1, "--async-save", 2),
        pytest.param(2, "--async-save", 20, marks=pytest.mark.slow),
        pytest.param(1, "--ckpt-format torch", 10, marks=pytest.mark.slow),
        pytest.param(1, "--ckpt-format torch_dist", 10, marks=pytest.mark.slow),
    ],
)
def test_sigkill_at_any_moment_leaves_a_checkpoint(train, tmp_path, ranks, mode, moments):
    flags = words(mode, DISTRIBUTED, DROPOUT, PRUNE, "--train-iters 5")
    start, folder = tmp_path / "start", tmp_path / "run"
    train(ranks, flags, "--exit-interval 2 --save", start)
    shutil.copytree(start, folder)
    both = ["--load", folder, "--save", folder]
    whole = train(ranks, flags, both, prepare=partial(print_operations, folder))
    count = whole.log.count("operation ")
    assert count >= moments
    named = set()
    for moment in ((2 * index + 1) * count // (2 * moments) for index in range(moments)):
        shutil.rmtree(folder)
        shutil.copytree(start, folder)
        with pytest.raises(RankFailed):
            train(ranks, flags, both, prepare=partial(kill_before_operation, folder, moment))
        named.add(tracker(folder))
        assert_same_weights(train(ranks, flags, "--load", folder), whole)
    assert len(named) > 1


def kill_between_the_renames(folder):
    def kill(number, event):
        if not (folder / "iter_0000003").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    on_file_operations(folder, kill)


def test_replacing_the_newest_checkpoint_never_loses_it(train, tmp_path):
    flags = ["--train-iters", 3, "--save-interval", 2, "--save", tmp_path]
    whole = train(1, flags)
    flags += ["--ckpt-step", 2, "--load", tmp_path]
    with pytest.raises(RankFailed):
        train(1, flags, "--clip-grad 0.01", prepare=partial(kill_between_the_renames, tmp_path))
    assert_same_weights(train(1, flags[:2], "--load", tmp_path), whole)
    train(1, flags, "--ckpt-format torch")
    assert entries(tmp_path)[:-1] == ["iter_0000002", "iter_0000003"]
    assert set(entries(tmp_path / "iter_0000003")) - SIDE_FILES == {"mp_rank_00"}


def print_each_report(folder):
    """Releases report a save to wandb, or to a callback."""
    from megatron.training import checkpointing

    def report(path=folder / TRACKER):
        print("reported", Path(path).read_text(), *entries(folder))

    if wandb := getattr(checkpointing, "wandb_utils", None):
        writer = mock.MagicMock(**{"Artifact.return_value.add_file": report})
        writer.run.entity = writer.run.project = "run"
        wandb.get_wandb_writer = lambda: writer
    else:
        save = wrap("megatron.training.checkpointing:save_checkpoint", reason="A callback.")
        save(lambda original, *args, **kwargs: original(*args, **kwargs | {"on_saved": report}))


@pytest.mark.releases
def test_a_save_is_reported_only_once_it_is_published(train, tmp_path):
    flags = words("--async-save --save-interval 4 --save", tmp_path)
    log = train(1, flags, prepare=partial(print_each_report, tmp_path)).log
    assert re.findall("reported .*", log) == ["reported 4 iter_0000004"]
