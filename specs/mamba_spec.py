"""Mamba2 and hybrid stacks: `--spec mindspeed_adapter.specs.mamba_spec layer_spec`."""

from mindspeed_adapter.models.mamba import layer_spec as layer_spec
