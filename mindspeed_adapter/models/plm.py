"""PLM: MLA, and an MLP with a squared ReLU and no gate. transformers lacks it."""

from functools import partial

from mindspeed_adapter.models import converters, decoder, deepseek

layer_spec = deepseek.layer_spec

PLM = deepseek.DEEPSEEK_V3.derive(
    "plm",
    "PLMForCausalLM",
    spec=__name__,
    config_mapping=dict.fromkeys(("num_experts", "moe_ffn_hidden_size", "moe_router_topk")),
    fixed={
        **dict.fromkeys(("moe_router_score_function", "moe_router_enable_expert_bias")),
        **{"moe_router_dtype": None, "swiglu": None, "squared_relu": True},
    },
    converters=(*deepseek.LATENT, converters.only("hidden_act", "relu2")),
    weights=partial(
        decoder.weights,
        attention=deepseek.attention,
        mlp=partial(decoder.mlp, names=decoder.PROJECTIONS[1:]),
    ),
    # MindSpeed-LLM's spec has the latent's norm whatever the flags.
    translate=lambda args: setattr(args, "qk_layernorm", True),
    engine_entries=lambda _: {},
    assumed={
        **{"q_lora_rank": None, "hidden_act": "relu2", "rope_theta": 100000.0},
        **{"tie_word_embeddings": True, "max_position_embeddings": 4096},
    },
    remote_class="modeling_plm.PLMForCausalLM",
    mindspeed_specs=("plm_spec",),
)
