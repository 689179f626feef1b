"""The sparse shape: step time, kept bytes and operator calls, against transformers."""

from functools import partial
from typing import Any

import torch

from benchmarks import harness, moe
from benchmarks.delta import MegatronDelta
from benchmarks.dense import CHEAP, compare
from benchmarks.harness import Remote, TransformersTrainer

INDEXER = {"n_heads": 32, "head_dim": 64, "topk": 256}


class TransformersSparse(TransformersTrainer):
    def build_model(self) -> torch.nn.Module:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(
            "deepseek_v32",
            num_hidden_layers=harness.LAYERS,
            first_k_dense_replace=harness.LAYERS,
            hidden_size=harness.HIDDEN,
            intermediate_size=harness.MLP,
            num_attention_heads=harness.HEADS,
            num_key_value_heads=harness.HEADS,
            q_lora_rank=moe.Q_RANK,
            kv_lora_rank=moe.KV_RANK,
            qk_nope_head_dim=moe.PLAIN,
            qk_rope_head_dim=moe.ROTARY,
            v_head_dim=moe.VALUE,
            vocab_size=harness.VOCAB,
            use_cache=False,
            **{f"index_{name}": size for name, size in INDEXER.items()},
        )
        return AutoModelForCausalLM.from_config(config)


class MegatronSparse(MegatronDelta):
    """Its indexer does not learn, since transformers' cannot."""

    def build_config(self, **options: Any) -> Any:
        from megatron.core.transformer import MLATransformerConfig

        sizes = {f"dsa_indexer_{name}": size for name, size in INDEXER.items()}
        return MLATransformerConfig(enable_dsa_indexer=True, **moe.MLA, **sizes, **options)


def measure() -> list[dict[str, Any]]:
    trainers = {
        "transformers": Remote(TransformersSparse),
        "adapter": Remote(MegatronSparse),
        "adapter, cheap recomputation": Remote(partial(MegatronSparse, **CHEAP)),
    }
    return compare(trainers, {"transformers": "transformers"}, rounds=3)
