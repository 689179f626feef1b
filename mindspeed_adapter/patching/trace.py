"""Records which patches ran, for the coverage gate. Without the variable, it adds nothing."""

import functools
import os
from collections.abc import Callable
from typing import Any

from mindspeed_adapter.patching.patch import Patch

VARIABLE = "MINDSPEED_ADAPTER_TRACE"


def instrument(patch: Patch) -> Callable:
    """The patch's function, which appends the patch's name to the trace file when first run."""
    path = os.environ.get(VARIABLE)
    if not path:
        return patch.function

    @functools.cache
    def record() -> None:
        # Written at once, since a rank may be killed or leave through os._exit.
        with open(path, "a", encoding="utf-8") as file:
            file.write(patch.name + "\n")

    def traced(*args: Any, **kwargs: Any) -> Any:
        record()
        return patch.function(*args, **kwargs)

    return traced
