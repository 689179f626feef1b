"""Patches follow the job into spawned processes."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.patches import install
from mindspeed_adapter.patches.feature import Feature

feature = Feature("workers")


@feature.wrap(
    "multiprocessing.process:BaseProcess.start",
    "A spawned worker, such as the checkpoint writer, would run Megatron unpatched.",
    retire="Never.",
)
def carry_patches(original: Callable, self: Any) -> None:
    # The child unpickles its process object, and to find this function it imports the adapter.
    self._mindspeed_adapter = install
    original(self)
