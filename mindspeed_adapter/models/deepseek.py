"""DeepSeek-V3, and Kimi-K2, which is the same model at other sizes."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.layer_spec import per_layer_spec
from mindspeed_adapter.layers.provider import transformer_layer
from mindspeed_adapter.messages import logger
from mindspeed_adapter.models import converters, decoder, moe_converters
from mindspeed_adapter.models.config import LATENT_EPSILON
from mindspeed_adapter.models.converters import require
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.llama import LLAMA
from mindspeed_adapter.models.weights import WeightMapping

YARN = converters.YARN | {"mscale": "mscale", "mscale_all_dim": "mscale_all_dim"}


def _layer(config: Any, layer_number: int) -> Any:
    if not config.multi_latent_attention:
        raise AdapterError("The DeepSeek spec needs an MLATransformerConfig.")
    return transformer_layer(config, layer_number)


layer_spec = per_layer_spec(_layer)


def _check(args: Namespace) -> Iterator[str]:
    if not args.multi_latent_attention:
        yield "The DeepSeek spec needs --multi-latent-attention. Add it, or remove --spec."


def _use_transformers_epsilon(args: Namespace) -> None:
    if args.latent_norm_epsilon != LATENT_EPSILON:
        logger.warning(
            f"transformers gives MLA's latent norms the epsilon {LATENT_EPSILON:g}, and the run "
            f"had {args.latent_norm_epsilon:g}, so its logits differ slightly."
        )
        args.latent_norm_epsilon = LATENT_EPSILON


def attention(args: Namespace) -> Iterator[WeightMapping]:
    def own(name: str, hf_name: str, *shape: int, dim: int | None = None) -> WeightMapping:
        return WeightMapping(f"self_attention.{name}", {f"self_attn.{hf_name}.weight": shape}, dim)

    hidden, heads, rotary = args.hidden_size, args.num_attention_heads, args.qk_pos_emb_head_dim
    q, kv = heads * (args.qk_head_dim + rotary), heads * (args.qk_head_dim + args.v_head_dim)
    yield decoder.norm("input_layernorm.weight", "input_layernorm", hidden)
    if rank := args.q_lora_rank:
        yield own("linear_q_down_proj.weight", "q_a_proj", rank, hidden)
        yield own("linear_q_up_proj.layer_norm_weight", "q_a_layernorm", rank)
        yield own("linear_q_up_proj.weight", "q_b_proj", q, rank, dim=0)
    else:
        yield own("linear_q_proj.weight", "q_proj", q, hidden, dim=0)
    rank = args.kv_lora_rank
    yield own("linear_kv_down_proj.weight", "kv_a_proj_with_mqa", rank + rotary, hidden)
    yield own("linear_kv_up_proj.layer_norm_weight", "kv_a_layernorm", rank)
    yield own("linear_kv_up_proj.weight", "kv_b_proj", kv, rank, dim=0)
    yield own("linear_proj.weight", "o_proj", hidden, heads * args.v_head_dim, dim=1)


def _latent_from_hf(config: Any) -> dict[str, Any]:
    require("num_key_value_heads", config.num_key_value_heads, config.num_attention_heads)
    return {"q_lora_rank": config.q_lora_rank}


def _latent_to_hf(args: Namespace) -> dict[str, Any]:
    return {"q_lora_rank": args.q_lora_rank, "num_key_value_heads": args.num_attention_heads}


def _rope_from_hf(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    require("The RoPE type", rope["rope_type"], "default", "yarn")
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), 1.0)
    options = {"rotary_base": converters.int_if_exact(rope["rope_theta"])}
    if rope["rope_type"] == "default":
        return options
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
        return options
    return options | converters.yarn_options(rope, YARN)


def _rope_to_hf(args: Namespace) -> dict[str, Any]:
    is_scaled = args.rotary_scaling_factor != 1
    scaling = converters.yarn_entries(args, YARN) | {"type": "yarn"} if is_scaled else None
    return {"rope_theta": float(args.rotary_base), "rope_scaling": scaling}


LATENT = (
    Converter(_latent_from_hf, _latent_to_hf),
    Converter(_rope_from_hf, _rope_to_hf),
    converters.TIED,
    converters.only("attention_bias", False),
    converters.only("rope_interleave", True),
)
DEEPSEEK_V3 = LLAMA.derive(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    spec="mindspeed_adapter.specs.deepseek_spec",
    config_mapping={
        **moe_converters.SIZES,
        "num_experts": "n_routed_experts",
        "num_query_groups": None,
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
    },
    fixed={
        **moe_converters.SIGMOID,
        "group_query_attention": False,
        "multi_latent_attention": True,
        "qk_layernorm": True,
    },
    converters=(*LATENT, converters.SILU, *moe_converters.GROUPED_EXPERTS),
    weights=partial(decoder.weights, attention=attention),
    check=_check,
    before_export=_use_transformers_epsilon,
    engine_entries=lambda _: {
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    remote_class="modeling_deepseek.DeepseekV3ForCausalLM",
    aliases=("deepseek3", "kimi_k2"),
    renamed=("kimi_k2",),
    mindspeed_specs=("deepseek_spec",),
)
