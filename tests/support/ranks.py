"""Running a function on real gloo ranks, forked from a server that has imported Megatron."""

import multiprocessing
import os
import random
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest
import torch

ON_CUDA = os.environ.get("TEST_PLATFORM") == "cuda"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])
# Below the ports of Ray and the engines. No two test workers take the same one.
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "2"))
_OWN = range(2200 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 5800, _WORKERS)
_PORTS = chain.from_iterable(repeat(random.SystemRandom().sample(_OWN, len(_OWN)), 10))


@dataclass
class Outcome:
    results: list
    log: str


class RankFailed(AssertionError):
    """The message is the failed rank's output, traceback last."""


def free_port():
    """The kernel could hand one of its own range to any connection before our user binds it."""
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("No port is free.")


def kill_tree(pid):
    """End a process that a test started, and its descendants."""
    try:
        parent = psutil.Process(pid)
        family = [*parent.children(recursive=True), parent]
    except psutil.NoSuchProcess:
        return
    for process in family:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def run_ranks(world_size, function, *args, timeout=420, **kwargs):
    """Call `function(*args, **kwargs)` on each rank, in torchrun's environment."""
    if ON_CUDA and world_size > torch.cuda.device_count():
        pytest.skip(f"NCCL needs a GPU for each of {world_size} ranks")
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save((function, args, kwargs), folder / "job")
        processes = [
            CONTEXT.Process(target=_rank_main, args=(rank, os.environ | shared, folder))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            _wait_for(processes, folder, time.monotonic() + timeout)
        finally:
            for process in processes:
                if process.is_alive():
                    kill_tree(process.pid)
        ranks = range(world_size)
        results = [torch.load(folder / f"{rank}.result", weights_only=False) for rank in ranks]
        return Outcome(results, "".join(_log(folder, rank) for rank in ranks))


def _wait_for(processes, folder, deadline):
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ended = wait(list(running), max(0, deadline - time.monotonic()))
        if not ended:
            logs = "\n".join(_log(folder, rank)[-2000:] for rank in running.values())
            raise TimeoutError(f"ranks {sorted(running.values())} did not end:\n{logs}")
        for rank in [running.pop(sentinel) for sentinel in ended]:
            processes[rank].join()
            if processes[rank].exitcode:
                # The first to fail has the cause. The others only lose their connection to it.
                marks = sorted(folder.glob("*.failed"), key=lambda path: int(path.read_text() or 0))
                first = int(marks[0].stem) if marks else rank
                raise RankFailed(f"rank {first} failed:\n{_log(folder, first)[-30000:]}")


def _log(folder, rank):
    return (folder / f"{rank}.log").read_text(errors="replace")


def _rank_main(rank, environ, folder):
    os.environ.clear()
    os.environ.update(environ, RANK=str(rank), LOCAL_RANK=str(rank))
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_num_threads(1)
    try:
        function, args, kwargs = torch.load(folder / "job", weights_only=False)
        result = function(*args, **kwargs)
    except BaseException:
        traceback.print_exc()
        (folder / f"{rank}.failed").write_text(str(time.monotonic_ns()))
        sys.exit(1)
    torch.save(result, folder / f"{rank}.result")
    if torch.distributed.is_initialized() and torch.distributed.get_backend() == "gloo":
        torch.distributed.barrier()
