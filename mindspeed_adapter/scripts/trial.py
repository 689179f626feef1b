"""One script, from its text to two steps of training, each part in processes of its own."""

import json
import multiprocessing
import os
import pkgutil
import socket
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.scripts.files import with_our_paths
from mindspeed_adapter.scripts.flags import STEPS, Flags, fewest_ranks, shrink

CONTEXT = multiprocessing.get_context("forkserver")
OWN_SPECS = ("mindspeed_llm.", "mindspeed_adapter.", "megatron.")
# What a trial's ranks see. They talk to nothing but each other.
ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHELASTIC_RESTART_COUNT": "0",
    "WANDB_MODE": "disabled",
}


def try_launch(launcher: str, given: Flags, shared: Path, folder: Path, seconds: float) -> dict:
    """Whether its flags are accepted at their real sizes, whether it trains, and if not why."""
    result: dict[str, Any] = {"accepted": False, "trains": False, "note": ""}
    real, deadline = with_our_paths(given, shared), time.monotonic() + seconds
    flags = shrink(real)
    ranks = fewest_ranks(flags)[0]
    try:
        for module, *_ in filter(None, map(real.get, ("spec", "mtp-spec"))):
            if not module.startswith(OWN_SPECS):
                raise AdapterError(f"The spec {module} is your own code, which is not run here.")
        if "hf-model" in given:
            raise AdapterError("The sizes of --hf-model cannot be shrunk. Use `plan` on its flags.")
        real.pop("global-batch-size", None)  # It suits the script's own number of ranks.
        _run("check", (real,), folder, deadline, fewest_ranks(real)[0], 1)
        result["accepted"] = True
        _run("supply", (flags,), folder, deadline, ranks, 1)
        flags = json.loads((folder / "flags.json").read_text())
        if "load" in flags and not (folder / "load").exists():
            result["note"] = "No family has this model, so it loads a checkpoint of its own."
            flags["train-iters"] = [str(STEPS + ("finetune" not in flags))]
            _run("save_one_step", (launcher, flags), folder, deadline, ranks, ranks)
        _run("train", (launcher, flags), folder, deadline, ranks, ranks)
    except AdapterError as error:
        return result | {"note": " ".join(str(error).split())}
    return result | {"trains": True}


def _run(step: str, args: tuple, folder: Path, deadline: float, world: int, ranks: int) -> None:
    """Call a function of `steps` on the first `ranks` of `world` ranks, as torchrun would."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    environ = ENVIRONMENT | {"MASTER_PORT": str(store.port), "WORLD_SIZE": str(world)}
    environ |= {"LOCAL_WORLD_SIZE": str(world), "TORCHELASTIC_USE_AGENT_STORE": str(ranks == world)}
    processes = [
        CONTEXT.Process(target=_rank, args=(step, args, folder, environ, rank))
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            if any(process.exitcode for process in processes):
                break
            if not wait(running, max(deadline - time.monotonic(), 0)):
                raise AdapterError("It did not end in time. Raise --timeout.")
        if codes := [process.exitcode for process in processes if process.exitcode]:
            cause = folder / "error.txt"
            raise AdapterError(
                cause.read_text() if cause.exists() else f"A rank died ({codes[0]})."
            )
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def _rank(step: str, args: tuple, folder: Path, environ: dict[str, str], rank: int) -> None:
    os.environ.update(environ, RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(folder)
    log = os.open(name := f"{step}.{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    try:
        pkgutil.resolve_name(f"mindspeed_adapter.scripts.steps:{step}")(*args)
    except BaseException as error:
        cause = str(error) if isinstance(error, AdapterError) else repr(error)
        if isinstance(error, SystemExit):  # The parser has printed why.
            sys.stderr.flush()
            cause = Path(name).read_text().rpartition("error: ")[2][-1000:]
        traceback.print_exc()
        # The first to fail has the cause. The others only lose their connection to it.
        with suppress(FileExistsError), open("error.txt", "x") as file:
            file.write(cause)
        sys.exit(1)
