"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer."""

from argparse import Namespace
from functools import partial
from typing import Any

from mindspeed_adapter.indexers import index_pattern
from mindspeed_adapter.models import converters, decoder, deepseek
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.moe_converters import layer_kinds
from mindspeed_adapter.models.weights import WeightMapping

KINDS = {"full": "F", "shared": "S"}
INDEXER = {f"dsa_indexer_{name}": f"index_{name}" for name in ("topk", "n_heads", "head_dim")}


def _attention(args: Namespace) -> decoder.Weights:
    yield from deepseek.attention(args)
    if args.layer is not None and index_pattern(args)[args.layer] == "S":
        return
    hidden, heads, width = args.hidden_size, args.dsa_indexer_n_heads, args.dsa_indexer_head_dim
    for name, shape in {
        "linear_wq_b.weight": (heads * width, args.q_lora_rank),
        "linear_wk.weight": (width, hidden),
        "linear_weights_proj.weight": (heads, hidden),
        "k_norm.weight": (width,),
        "k_norm.bias": (width,),
    }.items():
        weight = WeightMapping(name, {name.removeprefix("linear_"): shape})
        yield weight.within("self_attention.core_attention.indexer", "self_attn.indexer")


def _kinds_from_hf(config: Any) -> dict[str, Any]:
    dense, count = config.first_k_dense_replace, config.num_hidden_layers
    usual = ["dense" if layer < dense else "sparse" for layer in range(count)]
    converters.require(
        "With its first_k_dense_replace, mlp_layer_types", config.mlp_layer_types, usual
    )
    for kind in (kinds := getattr(config, "indexer_types", None) or ["full"]):
        converters.require("The indexer type", kind, *KINDS)
    return {
        "index_topk_pattern": "".join(map(KINDS.__getitem__, kinds)) if "shared" in kinds else None
    }


def _kinds_to_hf(shares: bool, args: Namespace) -> dict[str, Any]:
    entries = {
        "mlp_layer_types": ["sparse" if each else "dense" for each in layer_kinds(args)],
        "layer_types": ["indexed_attention"] * args.num_layers,
    }
    if shares:
        entries["indexer_types"] = ["full" if x == "F" else "shared" for x in index_pattern(args)]
    return entries


DEEPSEEK_V32 = deepseek.DEEPSEEK_V3.derive(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    config_mapping=INDEXER,
    fixed={"enable_dsa_indexer": True},
    converters=(
        *deepseek.DEEPSEEK_V3.converters,
        Converter(_kinds_from_hf, partial(_kinds_to_hf, False)),
    ),
    weights=partial(decoder.weights, attention=_attention),
    remote_class=None,
    aliases=("deepseek32",),
)
GLM_5 = DEEPSEEK_V32.derive(
    "glm_moe_dsa",
    "GlmMoeDsaForCausalLM",
    fixed={"dsa_indexer_rope_interleaved": True},
    converters=(
        *deepseek.DEEPSEEK_V3.converters,
        Converter(_kinds_from_hf, partial(_kinds_to_hf, True)),
        converters.only("indexer_rope_interleave", True),
    ),
    aliases=("glm5",),
)
