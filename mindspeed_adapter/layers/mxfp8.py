"""Which linear layers compute in MXFP8: those that would in Transformer Engine."""

from types import SimpleNamespace
from typing import Any

from megatron.core.fp8_utils import is_first_last_bf16_layer

from mindspeed_adapter.ops.mxfp8 import E4M3, E5M2, Recipe

MLA_PROJECTIONS = [f"linear_{x}proj" for x in ("q_", "q_down_", "q_up_", "kv_down_", "")]
INDEXER_PROJECTIONS = ("linear_wq_b", "linear_wk")

autocast = SimpleNamespace(enabled=True)  # A framework may switch it off around a layer.


def recipe_of(linear: Any) -> Recipe | None:
    config = linear.config
    if not getattr(config, "fp8_format", None) or not getattr(linear, "is_quantized", False):
        return None
    if not autocast.enabled or (linear.is_expert and not config.use_gmm_fp8):
        return None
    gradient = E5M2 if config.fp8_format == "hybrid" else E4M3
    return Recipe(gradient, config.fp8_wgrad, config.fp8_reuse_quantized_weight)


def mark_quantized(model: Any) -> None:
    """Decide for each module of a model, or of a block of layers.

    Of those that are made elsewhere or later, such as a framework's value head or LoRA factors,
    only Transformer Engine's classes are quantised.
    """
    config = model.config
    is_sparse = config.enable_dsa_indexer or config.experimental_attention_variant == "dsa"
    is_mla_quantized = not is_sparse or getattr(config, "mla_proj_use_quantization", True)
    quantizes = {
        "output_layer": False,
        "mtp": not getattr(config, "keep_mtp_in_bf16", False),
        "compressor": False,
        "linear_weights_proj": not config.kv_compress
        and getattr(config, "dsa_indexer_weights_proj_use_quantization", True),
        # Sparse attention absorbs this weight, and multiplies no token by it.
        "linear_kv_up_proj": is_mla_quantized and not config.enable_dsa_indexer,
        **dict.fromkeys(MLA_PROJECTIONS, is_mla_quantized),
        **dict.fromkeys(
            INDEXER_PROJECTIONS, getattr(config, "dsa_indexer_qk_proj_use_quantization", True)
        ),
    }
    left = [x for name, x in model.named_modules() if not quantizes.get(name.split(".")[-1], True)]
    for layer in getattr(model, "decoder", model).layers:
        if is_first_last_bf16_layer(config, layer.layer_number - 1):
            left.append(layer)
    exceptions = {module for each in left for module in each.modules()}
    for module in model.modules():
        module.is_quantized = module not in exceptions
