"""What the rank server imports once, so that a forked rank starts at once."""

import gc
import importlib

import mindspeed_adapter  # noqa: F401

for name in (
    "mindspeed_adapter.training.gpt",
    "transformers.models.llama.modeling_llama",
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
    "mindspeed_adapter.scripts.preload",
    "hypothesis",
    "pytest",
):
    importlib.import_module(name)


# With its 100,000 documents, `--mock-data` would take longer than the rest of a launch.
importlib.import_module("megatron.core.datasets.gpt_dataset").MockGPTLowLevelDataset.size = 1000
importlib.import_module("tests.support.edits").watch()
# A test may name families of its own in the environment, after the server has started.
importlib.import_module("mindspeed_adapter.models.family").families.cache_clear()
# Otherwise each rank's first collection walks, and so copies, every page that it inherited.
gc.freeze()
