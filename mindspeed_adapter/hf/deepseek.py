"""The table of DeepSeek-V3 and of Kimi-K2, which is the same model at other sizes."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import moe, moe_options, options
from mindspeed_adapter.hf.moe_settings import NO_YARN
from mindspeed_adapter.hf.options import require
from mindspeed_adapter.hf.table import Option, Weight

LATENT_EPSILON = 1e-6  # Of the two latent norms in transformers, whatever config.json says.
YARN = {
    "rotary_scaling_factor": "factor",
    "yarn_original_max_position_embeddings": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "mscale": "mscale",
    "mscale_all_dim": "mscale_all_dim",
}


def attention(s: Namespace) -> Iterator[Weight]:
    def own(ours: str, theirs: str, *shape: int, cut: int | None = None) -> Weight:
        return Weight(f"self_attention.{ours}", {f"self_attn.{theirs}.weight": shape}, cut)

    hidden, heads, rotary = s.hidden_size, s.num_attention_heads, s.qk_pos_emb_head_dim
    q, kv = heads * (s.qk_head_dim + rotary), heads * (s.qk_head_dim + s.v_head_dim)
    yield Weight("input_layernorm.weight", {"input_layernorm.weight": (hidden,)})
    if rank := s.q_lora_rank:
        yield own("linear_q_down_proj.weight", "q_a_proj", rank, hidden)
        yield own("linear_q_up_proj.layer_norm_weight", "q_a_layernorm", rank)
        yield own("linear_q_up_proj.weight", "q_b_proj", q, rank, cut=0)
    else:
        yield own("linear_q_proj.weight", "q_proj", q, hidden, cut=0)
    yield own("linear_kv_down_proj.weight", "kv_a_proj_with_mqa", s.kv_lora_rank + rotary, hidden)
    yield own("linear_kv_up_proj.layer_norm_weight", "kv_a_layernorm", s.kv_lora_rank)
    yield own("linear_kv_up_proj.weight", "kv_b_proj", kv, s.kv_lora_rank, cut=0)
    yield own("linear_proj.weight", "o_proj", hidden, heads * s.v_head_dim, cut=1)


def _latent_settings(config: Any) -> dict[str, Any]:
    require("num_key_value_heads", config.num_key_value_heads, config.num_attention_heads)
    return {"q_lora_rank": config.q_lora_rank}


def _latent_config(s: Namespace) -> dict[str, Any]:
    return {"q_lora_rank": s.q_lora_rank, "num_key_value_heads": s.num_attention_heads}


def _rope_settings(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    require("The RoPE type", rope["rope_type"], "default", "yarn")
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), 1.0)
    settings = NO_YARN | {"rotary_base": options.whole(rope["rope_theta"])}
    if rope["rope_type"] == "default":
        return settings
    require("YaRN's attention_factor", rope.get("attention_factor"), None)
    require("YaRN's truncate", rope.get("truncate", True), True)
    require("YaRN's factor is given:", bool(rope["factor"]), True)
    mscale, all_dim = rope.get("mscale"), rope.get("mscale_all_dim")
    if not mscale if all_dim else mscale not in (None, 1):
        raise AdapterError(
            "transformers and DeepSeek's own code disagree about a YaRN that has only one of "
            "mscale and mscale_all_dim. Give both."
        )
    if rope["factor"] == 1:
        return settings
    given = {dest: rope[entry] for dest, entry in YARN.items() if rope.get(entry)}
    return settings | {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0} | given


def _rope_config(s: Namespace) -> dict[str, Any]:
    scaling: dict[str, Any] | None = None
    if s.rotary_scaling_factor != 1:
        scaling = {entry: float(getattr(s, dest)) for dest, entry in YARN.items()}
        scaling["original_max_position_embeddings"] = s.yarn_original_max_position_embeddings
        scaling["type"] = "yarn"
    return {"rope_theta": float(s.rotary_base), "rope_scaling": scaling}


DEEPSEEK_V3 = replace(
    moe.GLM4_MOE,
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    aliases=("deepseek3", "kimi_k2"),
    copied={
        **moe.without(moe.GLM4_MOE.copied, "num_query_groups", "add_qkv_bias", "qk_layernorm"),
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
    },
    fixed={
        **moe.GLM4_MOE.fixed,
        **dict.fromkeys(("rope_scaling_type", "rope_type", "rotary_seq_len_interpolation_factor")),
        "add_qkv_bias": False,
        "group_query_attention": False,
        "multi_latent_attention": True,
        "qk_layernorm": True,
    },
    options=(
        Option(_latent_settings, _latent_config),
        Option(_rope_settings, _rope_config),
        options.TIED,
        options.SILU,
        options.NO_WINDOW,
        options.only("attention_bias", False),
        options.only("rope_interleave", True),
        *moe_options.DEEPSEEK_EXPERTS,
    ),
    weights=partial(moe.weights, attention=attention),
    published_code="modeling_deepseek.DeepseekV3ForCausalLM",
)
