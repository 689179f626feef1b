"""What the rank server imports once, so that a forked rank starts at once."""

import gc
import importlib

import mindspeed_adapter  # noqa: F401

for name in (
    "mindspeed_adapter.training.gpt",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "hypothesis",
    "pytest",
):
    importlib.import_module(name)

# Otherwise each rank's first collection walks, and so copies, every page that it inherited.
gc.freeze()
