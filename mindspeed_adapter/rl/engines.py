"""The driver's view of an engine: starting it, generating, reloading and restarting."""

import asyncio
import secrets
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger
from mindspeed_adapter.rl.cluster import wait_for
from mindspeed_adapter.rl.engine.client import Client, NoReply

RESTARTS = 2  # Of one engine, for one piece of work.


class Node(NamedTuple):
    """One node's share of an engine."""

    host: Any
    address: str


class Engine:
    """It serves from `serve` to `pause`, and its weights change only between the two."""

    client: Client
    context_length: int

    def __init__(self, args: Namespace, nodes: list[Node], folder: str) -> None:
        self.folder, self.key = folder, secrets.token_hex()
        self.args, self.nodes = args, nodes if args.rollout_engine == "sglang" else nodes[:1]
        self.version, self.is_running, self.last_reply = 0, False, 0.0
        self.slots = asyncio.Semaphore(args.sglang_server_concurrency)
        self.starting = asyncio.Lock()

    async def serve(self, version: int) -> None:
        """Load what the receivers hold, which is `version`."""
        self.version = version
        if self.is_running:
            try:
                return await self.client.load(self.folder, version, self.args.offload_rollout)
            except NoReply as error:
                logger.warning(f"{error} Restarting it.")
        await self._start()

    async def pause(self) -> None:
        try:
            await self.client.pause(self.args.offload_rollout)
        except NoReply as error:  # Trainers may need its devices now.
            logger.warning(f"{error} Restarting it after this rollout's training.")
            self.is_running = False
        if not self.is_running:
            wait_for([node.host.end_engine.remote() for node in self.nodes])

    async def generate(self, body: dict[str, Any]) -> dict[str, Any]:
        async with self.slots:
            return await self._persist(lambda client: client.generate(body, self.version))

    async def _persist[T](self, work: Callable[[Client], Awaitable[T]]) -> T:
        restarts = 0
        while True:
            async with self.starting:
                client = self.client
            try:
                return await self._watch(asyncio.ensure_future(work(client)))
            except NoReply as error:
                if (restarts := restarts + 1) > RESTARTS:
                    raise
                async with self.starting:
                    if client is self.client:  # Of all the requests that failed, the first does it.
                        logger.warning(f"{error} Restarting it.")
                        await self._start()

    async def _watch[T](self, task: asyncio.Future[T]) -> T:
        """An engine that works through a long queue is healthy."""
        since, patience = time.monotonic(), self.args.rollout_timeout
        try:
            while not task.done():
                if (left := max(since, self.last_reply) + patience - time.monotonic()) <= 0:
                    raise NoReply(f"{self.client.url} finished no request in --rollout-timeout.")
                await asyncio.wait([task], timeout=left)
        finally:
            task.cancel()
        reply, self.last_reply = task.result(), time.monotonic()
        return reply

    async def _start(self) -> None:
        args, (first, address), self.is_running = self.args, self.nodes[0], False
        meeting = wait_for([first.free_ports.remote(address)])[0]
        ports = wait_for([node.host.free_ports.remote(node.address) for node in self.nodes])
        dtype = "float32" if args.fp32 else "float16" if args.fp16 else "bfloat16"
        launches = []
        for rank, (node, port) in enumerate(zip(self.nodes, ports, strict=True)):
            words = ["--model-path", self.folder, "--weight-version", self.version]
            words += ["--host", node.address, "--port", port, "--dtype", dtype]
            if args.rollout_engine == "sglang":
                words += ["--nnodes", len(self.nodes), "--node-rank", rank]
                words += ["--dist-init-addr", f"{address}:{meeting}"]
            launches.append(node.host.launch.remote(list(map(str, words)), node.address, self.key))
        wait_for(launches)
        client = Client(f"http://{address}:{ports[0]}", args.rollout_timeout, self.key)
        deadline = time.monotonic() + args.rollout_timeout
        while not await client.is_healthy():
            for failure in filter(None, wait_for([x.host.failure.remote() for x in self.nodes])):
                raise AdapterError(f"The engine on {address} did not start. It {failure}")
            if time.monotonic() > deadline:
                raise AdapterError(f"The engine on {address} did not start in --rollout-timeout.")
            await asyncio.sleep(0.2)
        self.context_length = await client.context_length()
        self.client, self.is_running = client, True
