"""The moe shape: step time, bytes kept for backward, and operator calls, against transformers."""

from functools import partial
from typing import Any

import torch

from benchmarks.dense import CHEAP, compare
from benchmarks.harness import (
    HEADS,
    HIDDEN,
    LAYERS,
    VOCAB,
    MegatronTrainer,
    Remote,
    TransformersTrainer,
)

Q_RANK, KV_RANK, PLAIN, ROTARY, VALUE = 128, 64, 64, 32, 64
EXPERTS, WIDTH, TOP_K, ROUTER_GROUPS, TOP_GROUPS, SCALING = 64, 128, 8, 1, 1, 2.5
MLA: dict[str, Any] = {
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": KV_RANK,
    "qk_head_dim": PLAIN,
    "qk_pos_emb_head_dim": ROTARY,
    "v_head_dim": VALUE,
    "qk_layernorm": True,
    "rope_type": "rope",
}


class TransformersMoE(TransformersTrainer):
    def build_model(self) -> torch.nn.Module:
        from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

        config = DeepseekV3Config(
            num_hidden_layers=LAYERS,
            hidden_size=HIDDEN,
            num_attention_heads=HEADS,
            num_key_value_heads=HEADS,
            q_lora_rank=Q_RANK,
            kv_lora_rank=KV_RANK,
            qk_nope_head_dim=PLAIN,
            qk_rope_head_dim=ROTARY,
            v_head_dim=VALUE,
            first_k_dense_replace=0,
            n_routed_experts=EXPERTS,
            moe_intermediate_size=WIDTH,
            num_experts_per_tok=TOP_K,
            n_group=ROUTER_GROUPS,
            topk_group=TOP_GROUPS,
            routed_scaling_factor=SCALING,
            n_shared_experts=1,
            vocab_size=VOCAB,
            use_cache=False,
        )
        return DeepseekV3ForCausalLM(config)


class MegatronMoE(MegatronTrainer):
    """With the experts' flags of the Kimi-K2 recipe."""

    def build_config(self, **options: Any) -> Any:
        from megatron.core.transformer import MLATransformerConfig

        return MLATransformerConfig(
            **MLA,
            mla_fa_without_pad=True,
            num_moe_experts=EXPERTS,
            moe_ffn_hidden_size=WIDTH,
            moe_shared_expert_intermediate_size=WIDTH,
            moe_router_topk=TOP_K,
            moe_router_score_function="sigmoid",
            moe_router_topk_scaling_factor=SCALING,
            moe_router_enable_expert_bias=True,
            moe_router_load_balancing_type="none",
            moe_token_dispatcher_type="alltoall",
            moe_grouped_gemm=True,
            moe_permute_fusion=True,
            **options,
        )


def measure() -> list[dict[str, Any]]:
    trainers = {
        "transformers": Remote(TransformersMoE),
        "adapter": Remote(MegatronMoE),
        "adapter, cheap recomputation": Remote(partial(MegatronMoE, **CHEAP)),
    }
    return compare(trainers, {"transformers": "transformers"}, rounds=3)
