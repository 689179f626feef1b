"""Joining or starting Ray, and placing actors on its devices."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from mindspeed_adapter import platforms
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patching.swap import swapped

RESOURCES = {"npu": "NPU", "cuda": "GPU", "cpu": "CPU"}
VISIBLE = {"NPU": "ASCEND_RT_VISIBLE_DEVICES", "GPU": "CUDA_VISIBLE_DEVICES"}
PATIENCE = 300  # Seconds to wait for devices that another job holds.


@contextmanager
def connected(devices: int) -> Iterator[Path]:
    """Use the cluster of RAY_ADDRESS or `ray start`, or else a private one that ends with this.

    Yields the folder of Ray's logs. Ray has no public way to keep a private cluster to itself,
    which is why pyproject.toml bounds its release.
    """
    platform = platforms.current()
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if services.get_ray_address_from_environment(None, None) in (None, "local"):
            count = devices if platform.name == "cpu" else platform.runtime.device_count()
            options = {"address": "local", **_request(RESOURCES[platform.name], count)}
            options["object_store_memory"] = 256 << 20  # Only tokens pass through it.
            os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # Loopback alone.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
            stack.enter_context(swapped(ray_constants, ENABLE_RAY_CLUSTER=False))
            # Even with the dashboard and usage reports off, that process probes cloud metadata.
            stack.enter_context(swapped(Node, start_api_server=lambda *args, **kwargs: None))
        try:
            context = ray.init(logging_level=logging.WARNING, **options)
        except ConnectionError as error:
            raise AdapterError(
                f"Cannot join Ray: {error} For a private cluster, set RAY_ADDRESS=local."
            ) from error
        stack.callback(ray.shutdown)
        yield Path(context.address_info["session_dir"], "logs")


class Placement:
    """Bundles of devices, each within one node, all reserved at once or not at all."""

    def __init__(self, bundles: list[tuple[int, str | None]], resource: str) -> None:
        """A bundle is a count of devices, and any KEY=VALUE that its node must have as a label."""
        self.resource = resource
        for label in {None, *(label for _, label in bundles)}:
            sizes = [size for size, own in bundles if label in (None, own)]
            nodes = [
                int(node["Resources"].get(resource, 0))
                for node in ray.nodes()
                if node["Alive"] and _selector(label).items() <= node["Labels"].items()
            ]
            if sum(sizes) > sum(nodes) or max(sizes) > max(nodes):
                raise AdapterError(
                    f"The job needs {sum(sizes)} of Ray's {resource} resource, up to {max(sizes)} "
                    f"on one node, and the nodes{f' labelled {label}' * bool(label)} have {nodes}. "
                    "Add nodes, or lower the --actor-num-* flags or --rollout-num-gpus."
                )
        self.group = placement_group(
            [{resource: size} for size, _ in bundles],
            strategy="PACK",
            bundle_label_selector=[_selector(label) for _, label in bundles],
        )
        if not self.group.wait(PATIENCE):
            raise AdapterError(
                f"The job's devices did not come free within {PATIENCE} seconds. See `ray status`."
            )

    def start(self, kind: type, bundle: int, devices: int) -> Any:
        """An actor that holds that many of a bundle's devices."""
        strategy = PlacementGroupSchedulingStrategy(self.group, bundle)
        options: dict[str, Any] = {"num_cpus": 0} | _request(self.resource, devices)
        if path := os.environ.get("PYTHONPATH"):  # A worker reads it as it starts.
            folders = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
            options["runtime_env"] = {"env_vars": {"PYTHONPATH": folders}}
        return ray.remote(kind).options(scheduling_strategy=strategy, **options).remote()


class Actor:
    """What every actor can do before it has touched a device."""

    def set_variables(self, defaults: dict[str, str], settings: dict[str, str]) -> None:
        os.environ.update(defaults | dict(os.environ) | settings)

    def share_cores(self, count: int, threads: str | None) -> None:
        """Ray allows one thread, and an optimizer may step on the host. `threads` is the user's."""
        os.environ["OMP_NUM_THREADS"] = threads or str(
            max(len(os.sched_getaffinity(0)) // count, 1)
        )

    def whereabouts(self, resource: str) -> tuple[str, str, list[str]]:
        """Its node's id and address, and its devices."""
        context = ray.get_runtime_context()
        devices = context.get_accelerator_ids().get(resource, [])
        return context.get_node_id(), ray.util.get_node_ip_address(), list(map(str, devices))


def wait_for(calls: list) -> list:
    """The results, or the first failure as soon as it comes: the rest may be waiting on it."""
    try:
        pending = calls
        while pending:
            done, pending = ray.wait(pending)
            ray.get(done)
        return ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, AdapterError):
            raise error.cause from None
        raise
    except ray.exceptions.RayActorError as error:
        raise AdapterError(
            f"A trainer or an engine's host was lost. Launch again, to resume from --load. {error}"
        ) from error


def _selector(label: str | None) -> dict[str, str]:
    key, _, value = (label or "").partition("=")
    return {key: value} if label else {}


def _request(resource: str, count: int) -> dict[str, Any]:
    if resource == "NPU":
        return {"resources": {resource: count}}
    return {f"num_{resource.lower()}s": count}
