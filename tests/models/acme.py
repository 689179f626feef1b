"""A user's own family: Llama's layers under other names, with a spec that halves each MLP."""

from functools import partial

from megatron.core.transformer import TransformerLayer
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.models.family import families


class AcmeConfig(LlamaConfig):
    model_type = "acme"


class AcmeForCausalLM(LlamaForCausalLM):
    config_class = AcmeConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.register_forward_hook(lambda module, inputs, out: out / 2)


class Layer(TransformerLayer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.mlp.register_forward_hook(lambda module, inputs, out: (out[0] / 2, out[1]))


AutoConfig.register("acme", AcmeConfig)
AutoModelForCausalLM.register(AcmeConfig, AcmeForCausalLM)
layer_spec = per_layer_spec(partial(transformer_layer, module=Layer))
families()["llama"].derive("acme", "AcmeForCausalLM", spec=__name__)
