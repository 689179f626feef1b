"""The delta shape: step time, bytes kept for backward, and operator calls, against transformers."""

from functools import partial
from typing import Any

import torch

from benchmarks import harness
from benchmarks.dense import CHEAP, compare
from benchmarks.harness import MegatronTrainer, Remote, TransformersTrainer

SIZES = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


class TransformersDelta(TransformersTrainer):
    def build_model(self) -> torch.nn.Module:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(
            "qwen3_5_text",
            num_hidden_layers=harness.LAYERS,
            hidden_size=harness.HIDDEN,
            intermediate_size=harness.MLP,
            num_attention_heads=harness.HEADS,
            num_key_value_heads=harness.GROUPS,
            head_dim=harness.HIDDEN // harness.HEADS,
            vocab_size=harness.VOCAB,
            use_cache=False,
            **SIZES,
        )
        return AutoModelForCausalLM.from_config(config)


class MegatronDelta(MegatronTrainer):
    def build_config(self, **options: Any) -> Any:
        kinds = ("attention_output_gate", "qk_layernorm", "layernorm_zero_centered_gamma")
        return super().build_config(
            linear_attention_freq=4, **dict.fromkeys(kinds, True), **SIZES, **options
        )

    def build_model(self) -> torch.nn.Module:
        from megatron.core.models.gpt import GPTModel

        from mindspeed_adapter.specs.llama_spec import layer_spec

        rope = {"position_embedding_type": "rope", "rotary_percent": 0.25}
        return GPTModel(self.config, layer_spec, harness.VOCAB, harness.LENGTH, **rope).cuda()


def measure() -> list[dict[str, Any]]:
    trainers = {
        "transformers": Remote(TransformersDelta),
        "adapter": Remote(MegatronDelta),
        "adapter, cheap recomputation": Remote(partial(MegatronDelta, **CHEAP)),
    }
    return compare(trainers, {"transformers": "transformers"}, rounds=3)
