"""Trainers and engines on Ray, and the weights between them."""

import os
import re
import shutil
import socket
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist

from mindspeed_adapter import platforms
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger
from mindspeed_adapter.rl import engines
from mindspeed_adapter.rl.actors import Host, Rank
from mindspeed_adapter.rl.cluster import RESOURCES, VISIBLE, Placement, connected, wait_for

LAG = 60  # Seconds that a shared folder may take to show an update.
# Exported in the launch script, these reach the workers, unless a node sets its own.
SHARED_VARIABLES = re.compile(
    r"(HCCL|NCCL|GLOO|PYTORCH|TORCH|SGLANG|MINDSPEED_ADAPTER)_\w+(?<!_IP)"
    r"|ASCEND_LAUNCH_BLOCKING|CPU_AFFINITY_CONF|CUDA_DEVICE_MAX_CONNECTIONS|TASK_QUEUE_ENABLE"
)
# A receiver and an engine's rank share an NPU, and would take the same port.
HCCL_PORTS = dict.fromkeys(("HCCL_HOST_SOCKET_PORT_RANGE", "HCCL_NPU_SOCKET_PORT_RANGE"), "auto")


@contextmanager
def running(args: Namespace, words: list[str]) -> Iterator["Job"]:
    with connected(args.world_size + args.rollout_num_gpus), ExitStack() as cleanup:
        yield Job(args, words, cleanup)


class Job:
    def __init__(self, args: Namespace, words: list[str], cleanup: ExitStack) -> None:
        self.args, self.resource = args, RESOURCES[platforms.current().name]
        self.shared = _shared_folder(args, cleanup)
        each = min(args.rollout_num_gpus_per_engine, args.num_gpus_per_node)
        nodes, hosts = args.actor_num_nodes, args.rollout_num_gpus // each
        bundles = [(args.actor_num_gpus_per_node, args.actor_node_label)] * nodes
        place = Placement(bundles + [(each, args.rollout_node_label)] * hosts, self.resource)
        self.ranks = [
            place.start(Rank, rank // args.actor_num_gpus_per_node, 1)
            for rank in range(args.world_size)
        ]
        self.hosts = [place.start(Host, nodes + host, each) for host in range(hosts)]
        self.engines: list[engines.Engine] = []
        cleanup.callback(self._close_hosts)

        # All groups meet at the driver, so no port is guessed and none is open more widely.
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        meeting: tuple[str, int] = listener.getsockname()
        self.store = dist.TCPStore(
            *meeting, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        _set_variables(self.ranks, {}, self._environments())
        started = [rank.start.remote(words, meeting) for rank in self.ranks]
        self._prepare_hosts(args.rollout_num_gpus_per_engine // each)
        self.rollouts, self.prompts = wait_for(started)[0]
        if not self.shared:
            count = len(self.receivers)
            joins = [r.connect.remote(meeting, 1 + i, count) for i, r in enumerate(self.receivers)]
            wait_for(joins + [rank.connect.remote(count) for rank in self.ranks])

    def on_ranks(self, method: str, *arguments: Any) -> list:
        shared = [ray.put(argument) for argument in arguments]
        return wait_for([getattr(rank, method).remote(*shared) for rank in self.ranks])

    def sync(self, version: int) -> dict[str, float]:
        """Bring every engine to the trainer's weights. They go on serving until the load."""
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
        engines.serve(self.engines, version)
        return figures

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
        places = wait_for([rank.whereabouts.remote(self.resource) for rank in self.ranks])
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
        rising = sorted(devices, key=lambda device: (len(device), device))
        return {VISIBLE[self.resource]: ",".join(rising)} if devices else {}

    def _prepare_hosts(self, nodes_per_engine: int) -> None:
        # Unpickling Megatron's own types would import it.
        plain = {
            k: x for k, x in vars(self.args).items() if isinstance(x, str | float | int | None)
        }
        args = Namespace(**plain, sglang=self.args.sglang)
        args.update_weight_local_dir = os.path.abspath(
            args.update_weight_local_dir or tempfile.gettempdir()
        )
        places = wait_for([host.whereabouts.remote(self.resource) for host in self.hosts])
        ports = HCCL_PORTS if self.resource == "NPU" else {}
        _set_variables(self.hosts, ports, [self._showing(devices) for _, _, devices in places])
        wait_for([host.start.remote(args) for host in self.hosts])
        firsts: dict[str, Any] = {}
        for host, (node, _, _) in zip(self.hosts, places, strict=True):
            firsts.setdefault(node, host)
        self.receivers = list(firsts.values())
        # SGLang gives one path to all of an engine's nodes.
        name = os.urandom(6).hex()
        folder = wait_for([host.copy_checkpoint.remote(name) for host in self.receivers])[0]
        nodes = [engines.Node(h, place[1]) for h, place in zip(self.hosts, places, strict=True)]
        self.engines = [
            engines.Engine(args, nodes[start : start + nodes_per_engine], str(folder))
            for start in range(0, len(nodes), nodes_per_engine)
        ]

    def _close_hosts(self) -> None:
        """Ray ends the actors, but knows nothing of their engines and folders."""
        for engine in self.engines:
            engine.is_closed = True
        for rank in self.ranks:  # First, since a receiver may be waiting for one.
            ray.kill(rank)
        closing = [host.close.remote() for host in self.hosts]
        with suppress(ray.exceptions.RayError):
            ray.wait(closing, num_returns=len(closing), timeout=60)


def _set_variables(actors: list, defaults: dict[str, str], each: list[dict[str, str]]) -> None:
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
