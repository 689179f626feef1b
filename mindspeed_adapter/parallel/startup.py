"""Agreeing on whether start-up failed, before any process group exists."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from mindspeed_adapter.errors import AdapterError

ARRIVAL = timedelta(minutes=30)
FAREWELL = timedelta(seconds=20)


@contextmanager
def shared_verdict() -> Iterator[None]:
    """If the block fails on any rank of a torchrun job, it fails on all, with that rank's cause.

    torchrun ends the ranks of the node that failed, but the other nodes would wait for them until
    the collective time-out. This uses torchrun's own store, and does nothing without one.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        yield
        return
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = f"it exited with status {error}" if isinstance(error, SystemExit) else error
        with suppress(dist.DistError):  # Nothing may hide this rank's own error.
            _exchange(f"rank {os.environ['RANK']} could not start: {cause}", FAREWELL * 3)
        raise
    try:
        problem = _exchange("", ARRIVAL)
    except dist.DistError as error:
        raise AdapterError(
            f"Another node did not finish starting ({str(error).splitlines()[0]}). Its own log has "
            "the cause. Run `mindspeed-adapter doctor` there."
        ) from error
    if problem:
        raise AdapterError(problem)


def _exchange(problem: str, patience: timedelta) -> str:
    environ = os.environ
    client = dist.TCPStore(environ["MASTER_ADDR"], int(environ["MASTER_PORT"]), timeout=patience)
    store = dist.PrefixStore(f"mindspeed_adapter/{environ['TORCHELASTIC_RESTART_COUNT']}", client)
    if problem:
        store.set("problem", problem)
    _meet(store, "arrived", patience)
    if not store.check(["problem"]):
        return ""
    problem = store.get("problem").decode()
    # The first node to leave takes the store with it, so wait until all have read the cause.
    with suppress(dist.DistError):
        _meet(store, "read", FAREWELL)
    return problem


def _meet(store: dist.Store, name: str, patience: timedelta) -> None:
    if store.add(f"{name}/count", 1) >= int(os.environ["WORLD_SIZE"]):
        store.set(name, "")
    store.wait([name], patience)
