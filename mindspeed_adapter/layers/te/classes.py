"""Putting the classes in Megatron's modules."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

from megatron.core.extensions import transformer_engine as upstream
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, SequentialMLP

from mindspeed_adapter.layers.te import attention, grouped, linear
from mindspeed_adapter.patching.aliases import rebind

CLASSES = {
    name: value
    for module in (linear, grouped, attention)
    for name, value in vars(module).items()
    if name.startswith("TE") and value.__module__ == module.__name__
}


def install() -> None:
    """Without Transformer Engine, Megatron's are mocks, and its grouped ones None."""
    for name, ours in CLASSES.items():
        if (theirs := getattr(upstream, name)) is not None:
            rebind(theirs, ours)
            continue
        for module in list(sys.modules.values()):
            if type(module) is ModuleType and vars(module).get(name, ours) is None:
                setattr(module, name, ours)

    # These build its specs, and leave their own names for it as None.
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
    from megatron.core.models.gpt import gpt_layer_specs, moe_module_specs
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla

    users = (gpt_layer_specs, moe_module_specs, multi_latent_attention, multi_token_prediction)
    for module in (*users, absorbed_mla):
        for name, value in (CLASSES | {"TESpecProvider": TESpecProvider}).items():
            if vars(module).get(name, value) is None:
                setattr(module, name, value)


def experts(is_grouped: bool) -> Callable:
    if is_grouped:
        linears = (grouped.TEColumnParallelGroupedLinear, grouped.TERowParallelGroupedLinear)
        return partial(grouped.NumberedExperts, submodules=GroupedMLPSubmodules(*linears))
    submodules = MLPSubmodules(linear.TEColumnParallelLinear, linear.TERowParallelLinear)
    return partial(SequentialMLP, submodules=submodules)
