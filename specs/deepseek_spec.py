"""DeepSeek and Kimi-K2 layers: `--spec mindspeed_adapter.specs.deepseek_spec layer_spec`."""

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.layer_spec import per_layer_spec


def deepseek_layer(config: TransformerConfig, layer_number: int) -> ModuleSpec:
    """MLA, then experts or a dense MLP, as `config.moe_layer_freq` says for this layer.

    It is Megatron's local layer under the patches, so multi-token prediction builds the same one.
    """
    if not config.multi_latent_attention:
        raise AdapterError("The DeepSeek spec needs an MLATransformerConfig.")
    return get_gpt_decoder_layer_specs(config, False, config.normalization)[layer_number - 1]


layer_spec = per_layer_spec(deepseek_layer)
