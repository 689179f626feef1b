"""A patch, as data."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mindspeed_adapter.errors import PatchError

Kind = Literal["wrap", "replace"]
Moment = Literal["call", "import", "before-import"]

# How to ask a top-level package for its version, where `__version__` will not do.
VERSION_READERS: dict[str, Callable[[], str]] = {}


@dataclass(frozen=True)
class Condition:
    """When a patch applies. It is tested once, as the target's module is imported."""

    description: str
    holds: Callable[[], bool]


@dataclass(eq=False)
class Patch:
    """One change to another package.

    `runs` says when `function` is called:
    - "call": at each call of the target.
    - "import": once, with the target, to make a change that is not a call.
    - "before-import": once, with no argument, just before the target module is first imported.
      It may return the contents of a module to stand in for it.
    """

    target: str
    kind: Kind
    function: Callable
    feature: str
    reason: str
    retire: str = ""
    condition: Condition | None = None
    runs: Moment = "call"
    applied: bool = False

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.target.partition(":")[2]

    @property
    def name(self) -> str:
        """Unique among patches: one function may serve many targets, and one target many."""
        return f"{self.feature}/{self.function.__name__} on {self.target}"

    def error(self, problem: str) -> PatchError:
        """An error that names this patch and the version of the package that it met."""
        package = self.module.partition(".")[0]
        if package in VERSION_READERS:
            version = VERSION_READERS[package]()
        else:
            version = getattr(sys.modules.get(package), "__version__", "of unknown version")
        return PatchError(f"patch {self.name} does not fit {package} {version}: {problem}")
