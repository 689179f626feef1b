"""What the fork server imports once, so that a forked rank starts at once."""

import functools
import gc
from argparse import ArgumentParser

import megatron.core.tokenizers.text  # noqa: F401
import peft  # noqa: F401
import transformers.models.auto.tokenization_auto  # noqa: F401
from megatron.training.argument_utils import ArgumentGroupFactory as Factory
from megatron.training.arguments import add_megatron_arguments

from mindspeed_adapter.models.family import families
from mindspeed_adapter.scripts import steps  # noqa: F401

# Megatron parses its configs' source for help texts, each time that it builds its parser.
_read = Factory._get_field_docstrings
_cached = functools.cache(lambda config: _read(object.__new__(Factory), config))
Factory._get_field_docstrings = lambda self, config: dict(_cached(config))
add_megatron_arguments(ArgumentParser())
families()
gc.freeze()  # Otherwise a fork's first collection would copy every page.
