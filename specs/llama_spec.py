"""Llama, Mistral and Qwen layers: `--spec mindspeed_adapter.specs.llama_spec layer_spec`."""

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig

from mindspeed_adapter.layers.layer_spec import per_layer_spec


def llama_layer(config: TransformerConfig, layer_number: int) -> ModuleSpec:
    """Megatron's local layer, which the patches put on the fused operators."""
    specs = get_gpt_decoder_layer_specs(config, False, config.normalization, config.qk_l2_norm)
    return specs[layer_number - 1]


layer_spec = per_layer_spec(llama_layer)
