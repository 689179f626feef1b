"""Which linear layers compute in MXFP8: those that would in Transformer Engine."""

from types import SimpleNamespace
from typing import Any

from megatron.core.fp8_utils import is_first_last_bf16_layer

from mindspeed_adapter.ops.mxfp8 import E4M3, E5M2, Recipe

autocast = SimpleNamespace(enabled=True)  # A framework may switch it off around a layer.


def recipe_of(linear: Any) -> Recipe | None:
    config = linear.config
    if not getattr(config, "fp8_format", None) or "is_unquantized" in vars(linear):
        return None
    if not autocast.enabled or (linear.is_expert and not config.use_gmm_fp8):
        return None
    gradient = E5M2 if config.fp8_format == "hybrid" else E4M3
    return Recipe(gradient, config.fp8_wgrad, config.fp8_reuse_quantized_weight)


def leave_unquantized(model: Any) -> None:
    """Mark the exceptions in a model, or in a block of layers."""
    config = model.config
    quantizes = {
        "output_layer": False,
        "mtp": not getattr(config, "keep_mtp_in_bf16", False),
        "compressor": False,
        "linear_weights_proj": not config.kv_compress
        and getattr(config, "dsa_indexer_weights_proj_use_quantization", True),
        # Sparse attention absorbs this weight, and multiplies no token by it.
        "linear_kv_up_proj": not config.enable_dsa_indexer,
    } | dict.fromkeys(
        ("linear_wq_b", "linear_wk"), getattr(config, "dsa_indexer_qk_proj_use_quantization", True)
    )
    left = [x for name, x in model.named_modules() if not quantizes.get(name.split(".")[-1], True)]
    for layer in getattr(model, "decoder", model).layers:
        if is_first_last_bf16_layer(config, layer.layer_number - 1):
            left.append(layer)
    for module in (module for each in left for module in each.modules()):
        vars(module)["is_unquantized"] = True
