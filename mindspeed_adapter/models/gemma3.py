"""Gemma 3: Gemma 2 with QK norms, and with another RoPE in the layers that have a window."""

from argparse import Namespace
from types import SimpleNamespace
from typing import Any

from mindspeed_adapter.models import converters, decoder, gemma2
from mindspeed_adapter.models.family import Converter


def _rope_from_hf(config: Any) -> dict[str, Any]:
    full, window = (config.rope_parameters[f"{x}_attention"] for x in ("full", "sliding"))
    converters.require("The RoPE type", full["rope_type"], "default", "linear")
    converters.require("The sliding layers' RoPE type", window["rope_type"], "default")
    is_other = "sliding_attention" in config.layer_types and window != full
    options = converters.ROPE.from_hf(SimpleNamespace(rope_parameters=full))
    return options | {"window_rotary_base": window["rope_theta"] if is_other else None}


def _rope_to_hf(args: Namespace) -> dict[str, Any]:
    base = float(args.window_rotary_base or args.rotary_base)
    return converters.ROPE.to_hf(args) | {"rope_local_base_freq": base}


def _beside_vision(args: Namespace) -> decoder.Weights:
    weights = gemma2.GEMMA2.weights(args)
    return (weight.renamed("language_model.{}".format) for weight in weights)


GEMMA3_TEXT = gemma2.GEMMA2.derive(
    "gemma3_text",
    "Gemma3ForCausalLM",
    fixed={"qk_layernorm": True},
    converters=(
        *(Converter(_rope_from_hf, _rope_to_hf), *gemma2.SHARED),
        converters.only("attn_logit_softcapping", None),  # transformers would not apply it.
    ),
)
GEMMA3 = GEMMA3_TEXT.derive(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    converters=(*GEMMA3_TEXT.converters, converters.only("final_logit_softcapping", None)),
    weights=_beside_vision,
    carried=("vision_tower.", "multi_modal_projector."),
)
