"""Llama, Mistral and Qwen layers: `--spec mindspeed_adapter.specs.llama_spec layer_spec`."""

from mindspeed_adapter.models.llama import layer_spec as layer_spec
