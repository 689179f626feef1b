"""The mamba shape: step time, bytes kept for backward, and operator calls, against transformers."""

from functools import partial
from typing import Any

import torch

from benchmarks.dense import CHEAP, compare
from benchmarks.harness import (
    HIDDEN,
    LAYERS,
    LENGTH,
    VOCAB,
    MegatronTrainer,
    Remote,
    TransformersTrainer,
)

EXPAND, HEAD, STATE, CHUNK = 2, 64, 128, 256


class TransformersMamba(TransformersTrainer):
    def build_model(self) -> torch.nn.Module:
        from transformers import Mamba2Config, Mamba2ForCausalLM

        config = Mamba2Config(
            num_hidden_layers=LAYERS,
            hidden_size=HIDDEN,
            expand=EXPAND,
            num_heads=EXPAND * HIDDEN // HEAD,
            head_dim=HEAD,
            state_size=STATE,
            n_groups=1,
            chunk_size=CHUNK,
            vocab_size=VOCAB,
            use_cache=False,
        )
        return Mamba2ForCausalLM(config)


class MegatronMamba(MegatronTrainer):
    def build_config(self, **options: Any) -> Any:
        sizes = {"expand": EXPAND, "head_dim": HEAD, "state_dim": STATE, "chunk_size": CHUNK}
        named = {f"mamba_{name}": size for name, size in sizes.items()}
        return super().build_config(mamba_num_groups=1, **named | options)

    def build_model(self) -> torch.nn.Module:
        from megatron.core.models.hybrid.hybrid_model import HybridModel

        from mindspeed_adapter.specs.mamba_spec import layer_spec

        return HybridModel(self.config, layer_spec, VOCAB, LENGTH).cuda()


def measure() -> list[dict[str, Any]]:
    trainers = {
        "transformers": Remote(TransformersMamba),
        "adapter": Remote(MegatronMamba),
        "adapter, cheap recomputation": Remote(partial(MegatronMamba, **CHEAP)),
        "adapter, chunks of 128": Remote(partial(MegatronMamba, mamba_chunk_size=128)),
    }
    return compare(trainers, {"transformers": "transformers"}, rounds=3)
