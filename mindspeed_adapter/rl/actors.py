"""What runs in Ray's workers: a training rank, and the host of an engine's devices.

They import torch only once told which devices to see, because that is read at import.
"""

import os
import random
import shutil
import socket
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import filelock

from mindspeed_adapter import platforms
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import printer
from mindspeed_adapter.rl.cluster import Actor
from mindspeed_adapter.rl.engine import sglang
from mindspeed_adapter.rl.engine.client import KEY_VARIABLE
from mindspeed_adapter.rl.engine.process import Process

SCRATCH = "mindspeed_adapter_rl_"
# Above Ray's ports, and below those that Linux hands out. SGLang binds a few past the one it gets.
PORTS = range(20_000, 32_000, 16)


def _store(address: tuple[str, int], timeout: float) -> Any:
    import torch.distributed as dist

    return dist.TCPStore(*address, timeout=timedelta(seconds=timeout))


class Rank(Actor):
    def start(self, words: list[str], store: tuple[str, int], log: Path) -> tuple:
        """Returns the rollouts and prompts that its checkpoint has done."""
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
        from mindspeed_adapter.rl import options, sync, trainer, weights

        self.args = args = options.parse(words)
        printer.stream = "stderr"  # The driver has shown the notices so far.
        self.store = _store(store, args.rollout_timeout)
        self.trainer = trainer.Trainer(args, self.store)
        self.publisher = weights.Publisher(args, self.trainer.model)
        self.encoder = sync.Encoder(
            args.update_weight_encoding,
            args.update_weight_buffer_size,
            deltas=args.update_weight_mode == "delta",
            sender=self.publisher.stage,
            senders=args.pipeline_model_parallel_size,
        )
        return args.iteration, args.consumed_train_samples

    def connect(self, receivers: int) -> None:
        from mindspeed_adapter.rl.transport import Channel

        if self.publisher.is_sender:
            self.channel = Channel(self.args, self.store, self.publisher.stage, 0, 1 + receivers)

    def train(self, samples: list) -> list[dict[str, float]]:
        if self.args.offload_train:
            self.offloaded.restore()
        return self.trainer.train(samples)

    def offload(self) -> None:
        from mindspeed_adapter.rl.offload import Offloaded

        self.offloaded = Offloaded(self.trainer.model, self.trainer.optimizer)

    def save(self, rollouts: int, prompts: int, is_last: bool) -> None:
        self.trainer.save(rollouts, prompts, is_last)

    def publish(self, version: int, full: bool, folder: Path | None) -> tuple[int, ...]:
        """Returns the parts and bytes that this rank sent, and its changed and total elements."""
        from mindspeed_adapter.rl.transport import write_part

        tensors, size = self.publisher.tensors(), 0
        if not self.publisher.is_sender:
            next(tensors, None)
            return 0, 0, 0, 0
        for index, part in enumerate(self.encoder.encode(tensors, version, full)):
            size += len(part)
            if folder:
                write_part(folder, self.publisher.stage, index, part)
            else:
                self.channel.send(part)
        if not folder:
            self.channel.send(b"")
        return index + 1, size, self.encoder.changed, self.encoder.total

    def commit(self, acknowledgements: list[dict[int, str]]) -> None:
        for receipts in acknowledgements if self.publisher.is_sender else ():
            self.encoder.commit(receipts)


class Host(Actor):
    """It runs one node's share of one engine. The first on each node is also its receiver."""

    process: Process | None = None
    scratch: Path | None = None

    def start(self, args: Namespace, log: Path) -> None:
        self.args, self.log, self.blocks = args, log, iter(random.sample(PORTS, len(PORTS)))
        log.parent.mkdir(parents=True, exist_ok=True)
        self.python, self.words = sys.executable, ["mindspeed_adapter.rl.engine.embedded"]
        if args.rollout_engine == "sglang":
            self.python, options = sglang.checked(args, os.environ[platforms.VARIABLE])
            self.words = ["sglang.launch_server", *options]

    def copy_checkpoint(self, name: str) -> Path:
        """Become this node's receiver. Returns the folder that its engines load."""
        from mindspeed_adapter.rl.sync import Receiver

        args = self.args
        self.scratch = Path(args.update_weight_local_dir, SCRATCH + name)
        _remove_abandoned(self.scratch.parent)
        self.lock = filelock.FileLock(f"{self.scratch}.lock", thread_local=False)
        try:
            self.lock.acquire()
        except OSError as error:
            raise AdapterError(f"--update-weight-local-dir cannot be written: {error}.") from error
        self.receiver = Receiver(
            args.hf_model,
            self.scratch / "model",
            chunk_bytes=args.sglang_update_weight_delta_chunk_bytes,
            workers=args.sglang_update_weight_delta_read_workers,
        )
        return self.receiver.folder

    def connect(self, store: tuple[str, int], rank: int, receivers: int) -> None:
        from mindspeed_adapter.rl.transport import Channel

        client = _store(store, self.args.rollout_timeout)
        senders = range(self.args.pipeline_model_parallel_size)
        self.channels = [Channel(self.args, client, each, rank, 1 + receivers) for each in senders]

    def await_parts(self, folder: Path, count: int, patience: float) -> None:
        """A shared folder may show another host's files late."""
        from mindspeed_adapter.rl.transport import parts_in

        deadline = time.monotonic() + patience
        while len(parts_in(folder)) < count and time.monotonic() < deadline:
            time.sleep(0.2)

    def receive(self, version: int, folder: Path | None) -> dict[int, str] | str:
        """Returns the receipts, or why the update was refused."""
        from mindspeed_adapter.rl.sync import UpdateError
        from mindspeed_adapter.rl.transport import parts_in, receive_all

        with tempfile.TemporaryDirectory(dir=self.scratch) as inbox:
            if not folder:
                receive_all(self.channels, folder := Path(inbox))
            try:
                return self.receiver.apply(parts_in(folder), version)
            except UpdateError as error:
                return f"{socket.gethostname()}: {error}"

    def export(self, folder: Path) -> None:
        from mindspeed_adapter.rl.exports import write

        write(self.receiver.folder, folder)

    def free_ports(self, address: str) -> int:
        """The first of a block of ports that this host has not given out before."""
        for first in self.blocks:
            with suppress(OSError), ExitStack() as held:
                for port in range(first, first + PORTS.step):
                    held.enter_context(socket.create_server((address, port)))
                return first
        raise AdapterError(f"{address} has no free ports from {PORTS.start} to {PORTS.stop}.")

    def launch(self, words: list[str], address: str, key: str) -> None:
        self.end_engine()
        environ = sglang.environment(self.args, os.environ[platforms.VARIABLE], address)
        (module, *options), environ[KEY_VARIABLE] = self.words, key
        self.process = Process(self.python, [module, *words, *options], environ, self.log)

    def failure(self) -> str | None:
        return self.process.failure() if self.process else None

    def end_engine(self) -> None:
        if self.process:
            self.process.end()
            self.process = None

    def close(self) -> None:
        self.end_engine()
        if self.scratch:
            self.lock.release()
            _remove_abandoned(self.scratch.parent)


def _remove_abandoned(parent: Path) -> None:
    """A job that is killed leaves its copy of the checkpoint. A live one holds that copy's lock."""
    for lock in parent.glob(f"{SCRATCH}*.lock"):
        with suppress(OSError), filelock.FileLock(lock, timeout=0):
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
            lock.unlink()
