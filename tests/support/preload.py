"""What the rank server imports once, so that a forked rank starts at once."""

import functools
import gc
import importlib
from argparse import ArgumentParser

import mindspeed_adapter  # noqa: F401

for name in (
    "mindspeed_adapter.training.gpt",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.deepseek_v3.modeling_deepseek_v3",
    "transformers.models.mamba2.modeling_mamba2",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "mindspeed_adapter.hf.flags",
    "mindspeed_adapter.checkpoints.loading",
    "mindspeed_adapter.data.launch",
    "mindspeed_adapter.models.deepseek",
    "mindspeed_adapter.models.mamba",
    "mindspeed_adapter.checkpoints.saving",
    "mindspeed_adapter.optim.build",
    "megatron.core.tokenizers.text",
    "peft",
    "hypothesis",
    "pytest",
):
    importlib.import_module(name)


def remember_help_texts():
    """Megatron parses its configs' source for them, each time that it builds its parser."""
    from megatron.training.argument_utils import ArgumentGroupFactory
    from megatron.training.arguments import add_megatron_arguments

    read = ArgumentGroupFactory._get_field_docstrings
    cached = functools.cache(lambda config: read(object.__new__(ArgumentGroupFactory), config))
    ArgumentGroupFactory._get_field_docstrings = lambda self, config: dict(cached(config))
    add_megatron_arguments(ArgumentParser())


remember_help_texts()
# With its 100,000 documents, `--mock-data` would take longer than the rest of a launch.
importlib.import_module("megatron.core.datasets.gpt_dataset").MockGPTLowLevelDataset.size = 1000
importlib.import_module("tests.support.edits").watch()
# Otherwise each rank's first collection walks, and so copies, every page that it inherited.
gc.freeze()
