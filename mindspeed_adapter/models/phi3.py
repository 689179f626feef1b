"""Phi-3, Phi-3.5-mini and Phi-4: Llama's layer, with fused projections and LongRoPE."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.models import converters, decoder
from mindspeed_adapter.models.family import Converter
from mindspeed_adapter.models.llama import LLAMA


def _weights(args: Namespace) -> decoder.Weights:
    return decoder.fused(decoder.weights(args), q_proj="qkv_proj", gate_proj="gate_up_proj")


def _length_to_hf(args: Namespace) -> dict[str, Any]:
    """transformers takes this one over RoPE's own entry."""
    length = args.rope_original_length or args.max_position_embeddings
    return {"original_max_position_embeddings": int(length)}


def _notices(config: dict, args: Namespace) -> Iterator[str]:
    yield from converters.dropouts(config, args, resid_pdrop=0, embd_pdrop=0)
    length = args.rope_scaling_type == "longrope" and args.rope_original_length
    if length and getattr(args, "seq_length", 0) > length:
        yield (
            f"--seq-length exceeds {length:g}, so every sample has LongRoPE's long factors. "
            "transformers gives a shorter batch the short ones."
        )


PHI3 = LLAMA.derive(
    "phi3",
    "Phi3ForCausalLM",
    converters=(
        *(*converters.PARTIAL, converters.WINDOW, Converter(lambda _: {}, _length_to_hf)),
        *(converters.only(x, False) for x in ("attention_bias", "mlp_bias", "lm_head_bias")),
    ),
    weights=_weights,
    notices=_notices,
    remote_class="modeling_phi3.Phi3ForCausalLM",
    aliases=("phi3.5",),
)
