"""What a family of models is, and finding one."""

import functools
import importlib
import os
import pkgutil
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megatron.training.argument_utils import gpt_config_from_args

from mindspeed_adapter import models
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.models.config import OPTIONS
from mindspeed_adapter.models.spellings import is_hybrid
from mindspeed_adapter.models.weights import WeightMapping

VARIABLE = "MINDSPEED_ADAPTER_FAMILIES"


class Converter(NamedTuple):
    """Options that config.json spells in another way."""

    from_hf: Callable[[Any], dict[str, Any]]  # Given a transformers config.
    to_hf: Callable[[Namespace], dict[str, Any]]  # Returns entries of config.json.


@dataclass(frozen=True, kw_only=True)
class Family:
    """`args` is a model as `describe` gives it, or a launch's arguments."""

    model_type: str
    architecture: str
    spec: str  # The module that exports its `layer_spec`.
    config_mapping: Mapping[str, str]  # An option, and the entry of config.json that equals it.
    fixed: Mapping[str, Any]  # Options that all its models have. The rest have their defaults.
    converters: tuple[Converter, ...]
    weights: Callable[[Namespace], Iterable[WeightMapping]]
    # Megatron's config of the whole model, whose builder makes the model class.
    model_config: Callable[[Namespace], Any] = gpt_config_from_args
    # Of one token's forward pass, beyond Megatron's count.
    uncounted_flops: Callable[[Namespace], int] = lambda args: 0
    translate: Callable[[Namespace], Any] = lambda *_: ()  # Completes a launch's arguments.
    check: Callable[[Namespace], Iterable[str]] = lambda *_: ()  # Yields their problems.
    # Where a run departs from transformers, given config.json and `args`.
    notices: Callable[[dict, Namespace], Iterable[str]] = lambda *_: ()
    before_export: Callable[[Namespace], Any] = lambda *_: ()  # May edit `args`.
    # Entries of config.json that SGLang and vLLM read, and transformers only assumes.
    engine_entries: Callable[[Namespace], dict[str, Any]] = lambda args: {}
    imported_args: Callable[[Namespace], Any] = lambda *_: ()  # What an import must record besides.
    extra_states: tuple[str, ...] = ()  # Modules outside the layers that store an FP8 record.
    ignored: tuple[str, ...] = ()  # Endings of Hugging Face tensors that are not learned.
    carried: tuple[str, ...] = ()  # Starts of those of other parts, which an export copies.
    # Such a model has its own entries of config.json under `text_config`.
    may_be_dense: bool = False  # Its converters, not `config_mapping`, say if there are experts.
    dropped: tuple[str, ...] = ()  # Starts of those of prediction layers that it cannot train.
    # If transformers lacks the model: the entries of config.json that its own code assumes.
    assumed: Mapping[str, Any] | None = None
    remote_class: str | None = None  # The class in `auto_map` that this stands in for.
    aliases: tuple[str, ...] = ()  # MindSpeed-LLM's values of --model-type-hf.
    renamed: tuple[str, ...] = ()  # Values of `model_type` that transformers does not know.
    mindspeed_specs: tuple[str, ...] = ()  # MindSpeed-LLM's names for `spec`.

    def derive(self, model_type: str, architecture: str, **changes: Any) -> "Family":
        """Register a family like this one. The mappings are merged, and None removes a key."""
        for name in changes.keys() & {"config_mapping", "fixed"}:
            merged = {**getattr(self, name), **changes[name]}
            changes[name] = {key: x for key, x in merged.items() if x is not None}
        own: dict[str, Any] = dict.fromkeys(("aliases", "renamed", "mindspeed_specs"), ())
        return register(
            replace(self, model_type=model_type, architecture=architecture, **own | changes)
        )

    def from_hf(self, config: Any) -> dict[str, Any]:
        """The options of the model that a transformers config describes."""
        if self.carried:
            is_tied, config = getattr(config, "tie_word_embeddings", False), config.text_config
            config.tie_word_embeddings |= is_tied
        found = {n: x.default for n, x in OPTIONS.items() if x.kind in ("weights", "tunable")}
        found |= {"spec": [self.spec, "layer_spec"], **self.fixed}
        found |= {name: getattr(config, entry) for name, entry in self.config_mapping.items()}
        for converter in self.converters:
            found |= converter.from_hf(config)
        return found

    def to_hf(self, args: Namespace) -> dict[str, Any]:
        entries = {entry: getattr(args, name) for name, entry in self.config_mapping.items()}
        for converter in self.converters:
            entries |= converter.to_hf(args)
        if self.carried:
            entries = {
                "text_config": entries,
                "tie_word_embeddings": entries["tie_word_embeddings"],
            }
        return {"architectures": [self.architecture], "model_type": self.model_type} | entries


_REGISTERED: dict[str, Family] = {}


def register(family: Family) -> Family:
    if unknown := {*family.config_mapping, *family.fixed} - OPTIONS.keys():
        raise AdapterError(
            f"The family {family.model_type} has unknown options: {sorted(unknown)}."
        )
    if _REGISTERED.setdefault(family.model_type, family) is not family:
        raise AdapterError(f"The model_type {family.model_type} has a family already.")
    return family


@functools.cache
def families() -> dict[str, Family]:
    """By `model_type`. It also holds those that are registered later."""
    own = sorted(each.name for each in pkgutil.iter_modules(models.__path__))
    for name in ("llama", *own):  # Of several families that fit, the first is taken.
        importlib.import_module(f"{models.__name__}.{name}")
    for name in os.environ.get(VARIABLE, "").replace(",", " ").split():
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise AdapterError(
                f"{VARIABLE} names {name}, which does not import: {error}."
            ) from error
    return _REGISTERED


def family_of(args: Namespace) -> Family:
    """The one that builds a launch's model. Families with one spec must build alike."""
    fitting = [
        x for x in families().values() if x.fixed.get("is_hybrid_model", 0) == is_hybrid(args)
    ]
    return next((x for x in fitting if args.spec == [x.spec, "layer_spec"]), fitting[0])


def mindspeed_specs() -> dict[str, str]:
    """MindSpeed-LLM's specs, and the modules that stand for them. Its package is never imported."""
    pairs = ((name, x.spec) for x in families().values() for name in x.mindspeed_specs)
    return {f"mindspeed_llm.tasks.models.spec.{name}": spec for name, spec in pairs}
