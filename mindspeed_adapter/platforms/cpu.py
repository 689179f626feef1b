"""The CPU's counterpart of `torch.cuda`. Work runs in order, so streams never wait."""

import contextlib
import resource
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import psutil
import torch


class Event(torch.cpu.Event):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.recorded_at = 0.0

    def record(self, stream: "Stream | None" = None) -> None:
        self.recorded_at = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        """Milliseconds from this event to `end`."""
        return 1000 * (end.recorded_at - self.recorded_at)


class Stream(contextlib.nullcontext):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: "Stream") -> None: ...

    def synchronize(self) -> None: ...


class NoDevices(int):
    """A count of 0, by which every rank's device is number 0."""

    def __rmod__(self, rank: int) -> int:
        return 0


_STREAM = Stream()


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


is_available = is_current_stream_capturing = _constant(False)
# A device, not an index: it stays valid in calls that no redirect sees.
current_device = _constant(torch.device("cpu"))
device_count, get_device_name = NoDevices, _constant("CPU")
current_stream = default_stream = _constant(_STREAM)
stream = device = _constant(contextlib.nullcontext())
set_device = set_stream = synchronize = empty_cache = reset_peak_memory_stats = _constant(None)


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(new_state)


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def memory_allocated(device: Any = None) -> int:
    """The process's resident bytes."""
    return psutil.Process().memory_info().rss


def max_memory_allocated(device: Any = None) -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def mem_get_info(device: Any = None) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def memory_stats(device: Any = None) -> dict[str, int]:
    """The byte counts of CUDA's allocator statistics. The other entries read zero."""
    stats: dict[str, int] = defaultdict(int)
    for kind in ("allocated", "reserved"):
        stats[f"{kind}_bytes.all.current"] = memory_allocated()
        stats[f"{kind}_bytes.all.peak"] = max_memory_allocated()
    return stats
