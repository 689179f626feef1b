"""A feature: its flags, its checks and its patches, held as data."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from mindspeed_adapter import platforms, refused
from mindspeed_adapter.errors import raise_problems
from mindspeed_adapter.messages import dest_of
from mindspeed_adapter.patching.patch import (
    VERSION_READERS,
    Condition,
    Kind,
    Moment,
    Patch,
    Releases,
)

Status = Literal["implemented", "alias", "no-effect", "refused"]
Config = Literal["model", "optimizer"]
Check = Callable[[Any], Iterable[str]]


def is_loaded(package: str) -> bool:
    """Whether the real one is. `compat/` has a `transformer_engine` that only frameworks see."""
    module = sys.modules.get(package)
    return bool(module) and not hasattr(module, "IS_PLACEHOLDER")


ON_CPU = Condition("cpu", lambda: platforms.current().name == "cpu")
ON_NPU = Condition("npu", lambda: platforms.current().name == "npu")
OFF_CUDA = Condition("npu, cpu", lambda: platforms.current().name != "cuda")
CUDA_PACKAGES = ("transformer_engine", "apex")
# Megatron has tried to import these by the time that any of its modules is patched.
WITHOUT_TE = Condition("no Transformer Engine", lambda: not is_loaded("transformer_engine"))
WITHOUT_TE_OR_APEX = Condition(
    "no Transformer Engine or Apex", lambda: WITHOUT_TE.holds() and not sys.modules.get("apex")
)


@dataclass(frozen=True)
class Flag:
    """A launch flag. `parsing` holds argparse's keywords, and is None for upstream's own flags.

    With `config`, it is also a field of `TransformerConfig` or `OptimizerConfig`.
    """

    name: str
    status: Status
    note: str
    parsing: dict[str, Any] | None = None
    config: Config | None = None

    @property
    def dest(self) -> str:
        return (self.parsing or {}).get("dest", dest_of(self.name))

    @property
    def default(self) -> Any:
        parsing = self.parsing or {}
        implied = {"store_true": False, "store_false": True}.get(parsing.get("action", ""))
        return parsing.get("default", implied)

    def is_set(self, args: Namespace) -> bool:
        """Whether one of the adapter's flags has another value than its default."""
        return getattr(args, self.dest, self.default) != self.default


@dataclass(eq=False)
class Feature:
    """Only the modules in `releases/` give `releases`. Off those, the feature is absent."""

    name: str
    releases: Releases = field(default_factory=Releases)
    retire: str = "Never."  # The upstream change that would make its patches needless.
    is_stock: bool = False  # Megatron's own layers and optimizer need it, to run on the platform.
    flags: list[Flag] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    translators: list[Callable[[Namespace], None]] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    config_checks: list[Check] = field(default_factory=list)
    refusals: list[Check] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # Of Megatron's arguments.
    shadows: dict[str, str] = field(default_factory=dict)  # Its flags that ours replace, and why.

    def flag(
        self,
        name: str,
        note: str,
        *,
        status: Status = "implemented",
        config: Config | None = None,
        **parsing: Any,
    ) -> None:
        """Add a flag to Megatron's parser. With no argparse keywords, describe one of its own."""
        self.flags.append(Flag(name, status, note, parsing or None, config))

    def toggle(self, name: str, note: str, **options: Any) -> None:
        """Add a flag that takes no value, and is off by default."""
        self.flag(name, note, action="store_true", **options)

    def switch(self, name: str, note: str, *, config: Config) -> None:
        """Add a flag that is on by default, and its `--no-` form."""
        self.flag(name, note, config=config, action=BooleanOptionalAction, default=True)

    def translate[F: Callable[[Namespace], None]](self, function: F) -> F:
        """Rewrite the parsed arguments before Megatron validates them."""
        self.translators.append(function)
        return function

    def check[F: Check](self, function: F) -> F:
        """Yield problems with the translated arguments, each with its remedy."""
        self.checks.append(function)
        return function

    def refuse[F: Check](self, function: F) -> F:
        """Yield upstream's flags that are refused. It runs even when translation has failed."""
        self.refusals.append(function)
        return function

    def refuse_flags(
        self, table: refused.Table, when: Condition | None = None, in_configs: bool = True
    ) -> None:
        for reason, row in refused.rows(table):
            for each in row:
                parsing = {"dest": each.dest, "nargs": "*", "default": each.accepted or None}
                is_ours = refused.is_foreign(table)
                self.flags.append(Flag(each.name, "refused", reason, parsing if is_ours else None))

        @self.refuse
        def refuse(settings: Any) -> Iterable[str]:
            return refused.problems(table, settings) if when is None or when.holds() else ()

        self.config_checks += [refuse] * in_configs

    def check_config[F: Check](self, function: F) -> F:
        """Yield problems with a `TransformerConfig`, however it was made."""
        self.config_checks.append(function)
        return function

    def wrap[F: Callable](
        self,
        target: str,
        reason: str,
        *,
        retire: str | None = None,
        when: Condition | None = None,
        runs: Moment = "call",
        kind: Kind = "wrap",
        releases: Releases | None = None,
    ) -> Callable[[F], F]:
        """Declare a patch. One on a call into Megatron gets its arguments by name."""

        def decorate(function: F) -> F:
            patch = Patch(
                target, kind, function, self.name, reason, retire or self.retire, when, runs
            )
            patch.releases, patch.by_name = releases or self.releases, patch.package == "megatron"
            self.patches.append(patch)
            return function

        return decorate

    def replace[F: Callable](self, target: str, reason: str, **options: Any) -> Callable[[F], F]:
        return self.wrap(target, reason, kind="replace", **options)


FEATURES: list[Feature] = []
dry_run = False  # `plan` sets it: the job is for an NPU, and its files need not exist.
FOR_NPU = Condition("npu", lambda: dry_run or ON_NPU.holds())


def features() -> list[Feature]:
    """Those of the Megatron that Python finds."""
    version = VERSION_READERS["megatron"]()
    return [feature for feature in FEATURES if version in feature.releases]


def all_flags() -> list[Flag]:
    return [flag for feature in features() for flag in feature.flags]


def add_defaults(args: Namespace) -> None:
    """A namespace that was built by hand lacks the adapter's flags."""
    vars(args).update({x.dest: x.default for x in all_flags() if x.parsing and x.dest not in args})


def refusals(args: Namespace) -> list[str]:
    return [text for each in features() for find in each.refusals for text in find(args)]


@contextmanager
def beside_refusals(args: Namespace) -> Iterator[None]:
    """An error in the block does not hide the refused flags, which may well be its cause."""
    try:
        yield
    except Exception as error:
        if refused := refusals(args):
            raise_problems([*refused, str(error)])
        raise


def add_choices(parser: ArgumentParser, flag: str, *choices: str) -> ArgumentParser:
    """Let one of Megatron's flags take more values."""
    action = parser._option_string_actions[flag]
    action.choices = [*(action.choices or ()), *choices]
    return parser
