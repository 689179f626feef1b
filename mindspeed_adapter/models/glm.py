"""GLM-4.5 and GLM-4.5-Air."""

from mindspeed_adapter.models import converters, moe_converters
from mindspeed_adapter.models.llama import LLAMA

GLM4_MOE = LLAMA.derive(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    config_mapping={
        **moe_converters.SIZES,
        "num_experts": "n_routed_experts",
        "add_qkv_bias": "attention_bias",
        "qk_layernorm": "use_qk_norm",
    },
    fixed=moe_converters.SIGMOID,
    converters=(*converters.PARTIAL, *moe_converters.GROUPED_EXPERTS),
    aliases=("glm45", "glm45-air", "glm45-moe"),
)
