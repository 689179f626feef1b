"""Mamba2 and hybrid stacks: `--spec mindspeed_adapter.specs.mamba_spec layer_spec`."""

from megatron.core.transformer import ModuleSpec

from mindspeed_adapter.layers.hybrid_stack import Stack

layer_spec = ModuleSpec(Stack)
