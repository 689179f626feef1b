"""Trainers and engines on Ray, and the weights between them."""

import asyncio
import os
import re
import shutil
import socket
import tempfile
from argparse import Namespace
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist

from mindspeed_adapter import platforms
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger
from mindspeed_adapter.rl.actors import Host, Rank
from mindspeed_adapter.rl.cluster import RESOURCES, VISIBLE, Placement, connected, wait_for
from mindspeed_adapter.rl.engines import Engine, Node
from mindspeed_adapter.rl.flags import plain

LAG = 60  # Seconds that a shared folder may take to show an update.
# Exported in the launch script, these reach the workers, unless a node sets its own.
SHARED_VARIABLES = re.compile(
    r"(HCCL|NCCL|GLOO|PYTORCH|TORCH\w*|SGLANG|HF|MINDSPEED_ADAPTER)_\w+(?<!_IP)(?<!_TOKEN)"
    r"|ASCEND_LAUNCH_BLOCKING|CPU_AFFINITY_CONF|CUDA_DEVICE_MAX_CONNECTIONS|TASK_QUEUE_ENABLE"
)
# A receiver and an engine's rank share an NPU, and would take the same port.
HCCL_PORTS = dict.fromkeys(("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"), "auto")


@contextmanager
def running(args: Namespace, words: list[str]) -> Iterator["Job"]:
    sizes = (args.world_size, args.rollout_num_gpus)
    with connected(max(sizes) if args.colocate else sum(sizes)) as logs, ExitStack() as cleanup:
        yield Job(args, words, logs, cleanup)


class Job:
    """Engines serve from a sync until the training, and trainers work from then until the sync."""

    def __init__(self, args: Namespace, words: list[str], logs: Path, cleanup: ExitStack) -> None:
        self.args, self.resource = args, RESOURCES[platforms.current().name]
        self.shared, self.name = _shared_folder(args, cleanup), os.urandom(6).hex()
        self.logs = logs / f"train_rl_{self.name}"
        logger.warning(f"trainers and engines log to {self.logs}, each on its node.")
        self.engines: list[Engine] = []
        self._place()
        cleanup.callback(self._close_hosts)
        self.wait = cleanup.enter_context(asyncio.Runner()).run
        self._start_hosts()  # They check SGLang's flags, so they go first.

        # All groups meet at the driver, so no port is guessed and none is open more widely.
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        meeting: tuple[str, int] = listener.getsockname()
        self.store = dist.TCPStore(
            *meeting, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        _set_variables(self.ranks, self.resource, {}, self._environments())
        started = [
            rank.start.remote(words, meeting, self.logs / f"trainer_{at}.log")
            for at, rank in enumerate(self.ranks)
        ]
        self._prepare_engines()
        self.rollouts, self.prompts = wait_for(started)[0]
        if not self.shared:
            count = len(self.receivers)
            joins = [r.connect.remote(meeting, 1 + i, count) for i, r in enumerate(self.receivers)]
            wait_for(joins + [rank.connect.remote(count) for rank in self.ranks])

    def on_ranks(self, method: str, *arguments: Any) -> list:
        shared = [ray.put(argument) for argument in arguments]
        return wait_for([getattr(rank, method).remote(*shared) for rank in self.ranks])

    def train(self, samples: list) -> list[dict[str, float]]:
        """Returns each step's metrics."""
        self.wait(_all(engine.pause() for engine in self.engines))
        return self.on_ranks("train", samples)[0]

    def sync(self, version: int) -> dict[str, float]:
        """Bring every engine to the trainer's weights."""
        figures, answers = self._send(version, full=False)
        if refusals := [answer for answer in answers if isinstance(answer, str)]:
            logger.warning(f"{refusals[0]} Sending all weights.")
            figures, answers = self._send(version, full=True)
        if refusals := [answer for answer in answers if isinstance(answer, str)]:
            raise AdapterError(
                f"{refusals[0]} Even a full update failed. Check that the engines' hosts have room "
                "in --update-weight-local-dir, and can read any --update-weight-delta-dir."
            )
        self.on_ranks("commit", answers)
        if self.args.offload_train:
            self.on_ranks("offload")
        self.wait(_all(engine.serve(version) for engine in self.engines))
        return figures

    def export(self, folder: Path) -> None:
        """The weights of the last sync."""
        wait_for([self.receivers[0].export.remote(folder)])

    def _place(self) -> None:
        args, node = self.args, self.args.actor_num_gpus_per_node
        self.each = each = min(args.rollout_num_gpus_per_engine, args.num_gpus_per_node)
        hosts = args.rollout_num_gpus // each
        # These take no devices from Ray, and are shown those of `each` trainers.
        self.guests = min(hosts, args.world_size // each) if args.colocate else 0
        bundles = [(node, args.actor_node_label)] * args.actor_num_nodes
        bundles += [(each, args.rollout_node_label)] * (hosts - self.guests)
        place = Placement(bundles, self.resource)
        self.ranks = [place.start(Rank, rank // node, 1) for rank in range(args.world_size)]
        self.hosts = [place.start(Host, at * each // node, 0) for at in range(self.guests)]
        self.hosts += [
            place.start(Host, at, each) for at in range(args.actor_num_nodes, len(bundles))
        ]

    def _send(self, version: int, full: bool) -> tuple[dict[str, float], list]:
        folder = self.shared and self.shared / f"weight_v{version:06d}{'_full' * full}"
        sending = [rank.publish.remote(version, full, folder) for rank in self.ranks]
        if folder:
            count = sum(figures[0] for figures in wait_for(sending))
            for receiver in self.receivers:
                receiver.await_parts.remote(folder, count, LAG)
        results = wait_for(sending + [r.receive.remote(version, folder) for r in self.receivers])
        if folder and not self.args.update_weight_delta_keep_files:
            shutil.rmtree(folder, ignore_errors=True)
        _, size, changed, total = map(sum, zip(*results[: len(sending)], strict=True))
        return {"sync_bytes": size, "density": changed / total}, results[len(sending) :]

    def _environments(self) -> list[dict[str, str]]:
        """As under torchrun: a rank sees its neighbours' devices too, to reach them directly."""
        places = _places(self.ranks, self.resource)
        environments = []
        for rank, (node, _, own) in enumerate(places):
            local = [other for other, place in enumerate(places) if place[0] == node]
            environ: dict[str, int | str] = {
                "RANK": rank,
                "LOCAL_RANK": local.index(rank),
                "LOCAL_WORLD_SIZE": len(local),
            }
            if own:
                visible = self._showing([places[other][2][0] for other in local])
                environ |= visible
                environ["LOCAL_RANK"] = visible[VISIBLE[self.resource]].split(",").index(own[0])
            environments.append({name: str(x) for name, x in environ.items()})
        return environments

    def _showing(self, devices: list[str]) -> dict[str, str]:
        """Ray may be told not to set this. An NPU's runtime wants the devices in rising order."""
        return {VISIBLE[self.resource]: ",".join(_rising(devices))} if devices else {}

    def _devices(self) -> list[list[str]]:
        """Each host's."""
        ranks, node = _places(self.ranks, self.resource), self.args.actor_num_gpus_per_node
        found = [devices for _, _, devices in _places(self.hosts, self.resource)]
        for at in range(self.guests):
            bundle, start = divmod(at * self.each, node)
            own = _rising(x for place in ranks[bundle * node :][:node] for x in place[2])
            found[at] = own[start : start + self.each]
        return found

    def _start_hosts(self) -> None:
        args = plain(self.args)
        args.update_weight_local_dir = os.path.abspath(
            args.update_weight_local_dir or tempfile.gettempdir()
        )
        if os.sep in (args.sglang_python or ""):
            args.sglang_python = os.path.abspath(args.sglang_python)
        ports = HCCL_PORTS if self.resource == "NPU" else {}
        _set_variables(self.hosts, self.resource, ports, list(map(self._showing, self._devices())))
        logs = (self.logs / f"engine_{at}.log" for at in range(len(self.hosts)))
        wait_for([host.start.remote(args, log) for host, log in zip(self.hosts, logs, strict=True)])

    def _prepare_engines(self) -> None:
        places = _places(self.hosts, self.resource)
        firsts: dict[str, Any] = {}
        for host, (node, _, _) in zip(self.hosts, places, strict=True):
            firsts.setdefault(node, host)
        self.receivers = list(firsts.values())
        # SGLang gives one path to all of an engine's nodes.
        folder = wait_for([host.copy_checkpoint.remote(self.name) for host in self.receivers])[0]
        nodes = [Node(host, place[1]) for host, place in zip(self.hosts, places, strict=True)]
        count = self.args.rollout_num_gpus_per_engine // self.each
        self.engines = [
            Engine(self.args, nodes[start : start + count], str(folder))
            for start in range(0, len(nodes), count)
        ]

    def _close_hosts(self) -> None:
        """Ray ends the actors, but knows nothing of their engines and folders."""
        for rank in self.ranks:  # First, since a receiver may be waiting for one.
            ray.kill(rank)
        closing = [host.close.remote() for host in self.hosts]
        with suppress(ray.exceptions.RayError):
            ray.wait(closing, num_returns=len(closing), timeout=60)


async def _all(work: Iterable[Awaitable]) -> None:
    await asyncio.gather(*work)


def _rising(devices: Iterable[str]) -> list[str]:
    return sorted(devices, key=lambda device: (len(device), device))


def _places(actors: list, resource: str) -> list[tuple[str, str, list[str]]]:
    return wait_for([actor.whereabouts.remote(resource) for actor in actors])


def _set_variables(
    actors: list, resource: str, defaults: dict[str, str], each: list[dict[str, str]]
) -> None:
    nodes, threads = [x[0] for x in _places(actors, resource)], os.environ.get("OMP_NUM_THREADS")
    for actor, node in zip(actors, nodes, strict=True):
        actor.share_cores.remote(nodes.count(node), threads)
    shared = {name: x for name, x in os.environ.items() if SHARED_VARIABLES.fullmatch(name)}
    platform = {platforms.VARIABLE: platforms.current().name}
    calls = zip(actors, each, strict=True)
    wait_for(
        [actor.set_variables.remote(defaults | shared, own | platform) for actor, own in calls]
    )


def _shared_folder(args: Namespace, cleanup: ExitStack) -> Path | None:
    """A new folder for each run, so that no update of another run can be taken for ours."""
    if not args.update_weight_delta_dir:
        return None
    try:
        os.makedirs(args.update_weight_delta_dir, exist_ok=True)
        folder = Path(tempfile.mkdtemp("", "run_", args.update_weight_delta_dir)).absolute()
        folder.chmod(0o755)
    except OSError as error:
        raise AdapterError(f"--update-weight-delta-dir cannot be written: {error}.") from error
    if not args.update_weight_delta_keep_files:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
