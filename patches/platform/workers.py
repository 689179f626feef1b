"""Patches follow the job into spawned processes."""

import importlib
from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import Feature

feature = Feature("workers", is_stock=True)


class _Call:
    """Becomes `function(argument)` in the process that unpickles it."""

    def __init__(self, function: Callable, argument: Any) -> None:
        self.function, self.argument = function, argument

    def __reduce__(self) -> tuple:
        return self.function, (self.argument,)


@feature.wrap(
    "multiprocessing.spawn:get_preparation_data", "A spawned worker would run Megatron unpatched."
)
def carry_patches(original: Callable, name: str) -> dict[str, Any]:
    from multiprocessing.spawn import prepare

    # The worker reads this first, so it has the adapter before it runs the parent's script again.
    data = original(name)
    data["mindspeed_adapter"] = (
        _Call(prepare, {"sys_path": data["sys_path"]}),
        _Call(importlib.import_module, "mindspeed_adapter"),
    )
    return data
