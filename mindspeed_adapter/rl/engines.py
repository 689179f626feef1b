"""The driver's view of the engines: starting them, generating, reloading and restarting."""

import secrets
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger
from mindspeed_adapter.rl.cluster import wait_for
from mindspeed_adapter.rl.engine.client import Client, EngineDown, Reply

IN_FLIGHT = 512  # Requests at one engine.
RESTARTS = 2  # Of one engine, for one piece of work.


class Node(NamedTuple):
    """One node's share of an engine."""

    host: Any
    address: str


class Engine:
    def __init__(self, args: Namespace, nodes: list[Node], folder: str) -> None:
        self.folder, self.key = folder, secrets.token_hex()
        self.args, self.nodes = args, nodes if args.rollout_engine == "sglang" else nodes[:1]
        self.version: int | None = None  # None until it has started.
        self.is_closed = False  # Its threads may outlive the job, and must then start nothing.

    def serve(self, version: int) -> None:
        """Load what the receivers hold, which is `version`."""
        was_running, self.version = self.version is not None, version
        if was_running:
            self._persist(lambda: self.client.load(self.folder, version))
        else:
            self._start()

    def generate(self, requests: list[dict[str, Any]]) -> list[Reply]:
        replies: dict[int, Reply] = {}

        def ask_all() -> None:
            ask = partial(self.client.generate, version=self.version or 0, queue=len(requests))
            threads = ThreadPoolExecutor(IN_FLIGHT)
            asked = {
                threads.submit(ask, **x): n for n, x in enumerate(requests) if n not in replies
            }
            try:
                while asked:  # An engine that works through a long queue is healthy.
                    done, _ = wait(asked, self.args.rollout_timeout, FIRST_COMPLETED)
                    if not done:
                        raise EngineDown(
                            f"The engine at {self.client.url} finished no request within "
                            "--rollout-timeout."
                        )
                    replies.update((asked.pop(each), each.result()) for each in done)
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

        self._persist(ask_all)
        return [replies[index] for index in range(len(requests))]

    def _persist(self, work: Callable[[], None]) -> None:
        for _ in range(RESTARTS):
            try:
                return work()
            except EngineDown as error:
                if self.is_closed:
                    raise
                logger.warning(f"{error} Restarting it.")
                self._start()
        return work()

    def _start(self) -> None:
        args, (first, address) = self.args, self.nodes[0]
        meeting = wait_for([first.free_ports.remote(address)])[0]
        ports = wait_for([node.host.free_ports.remote(node.address) for node in self.nodes])
        launches = []
        for rank, (node, port) in enumerate(zip(self.nodes, ports, strict=True)):
            common = ["--model-path", self.folder, "--weight-version", self.version]
            common += ["--host", node.address, "--port", port]
            parallel = ["--tp-size", args.rollout_num_gpus_per_engine, "--nnodes", len(self.nodes)]
            parallel += ["--node-rank", rank, "--dist-init-addr", f"{address}:{meeting}"]
            launches.append(
                node.host.launch.remote(*(list(map(str, x)) for x in (common, parallel)), self.key)
            )
        wait_for(launches)
        self.client = Client(f"http://{address}:{ports[0]}", args.rollout_timeout, self.key)
        deadline = time.monotonic() + args.rollout_timeout
        while not (self.client.is_healthy() or self.is_closed):
            statuses = wait_for([node.host.exit_status.remote() for node in self.nodes])
            if ended := [status for status in statuses if status is not None]:
                raise AdapterError(
                    f"The engine on {address} exited with status {ended[0]} while starting. Its "
                    "output is above."
                )
            if time.monotonic() > deadline:
                raise AdapterError(f"The engine on {address} did not start in --rollout-timeout.")
            time.sleep(0.2)


def on_each(engines: list[Engine], work: Callable[..., Any], *arguments: Any) -> list:
    """`work(engine, *argument)` for all the engines at once."""
    threads = ThreadPoolExecutor(len(engines))
    try:
        return list(threads.map(work, engines, *arguments))
    finally:
        threads.shutdown(wait=False)


def serve(engines: list[Engine], version: int) -> None:
    on_each(engines, partial(Engine.serve, version=version))


def generate(engines: list[Engine], groups: list[list[dict[str, Any]]]) -> list[Reply]:
    """A prompt's requests go to one engine, which may then share its prefix."""
    count = len(engines)
    shares = [[request for group in groups[at::count] for request in group] for at in range(count)]
    replies = [iter(own) for own in on_each(engines, Engine.generate, shares)]
    return [next(replies[at % count]) for at, group in enumerate(groups) for _ in group]
