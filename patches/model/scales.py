"""Soft caps, scales of the embedding and of attention, and the gated tanh GELU."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE, Feature
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.models import spellings
from mindspeed_adapter.patching.swap import swapped

feature = Feature("scales", retire="Megatron's config has these options.")

ATTENTION_CAP = "C makes each score s into C tanh(s / C). On an NPU, attention runs its fallback."
NUMBERS = {
    "output_logit_softcapping": "C makes each logit z into C tanh(z / C), in every loss.",
    "query_pre_attn_scalar": "Divide attention's scores by the root of this, not of the head size.",
}

for _dest, _note in NUMBERS.items():
    feature.flag(flag_of(_dest), _note, config="model", type=float)
for _name, _note in {
    "--input-embeds-norm": "Multiply the embeddings by the root of the hidden size.",
    "--gelu-tanh": "A gated MLP, with the tanh approximation of GELU.",
}.items():
    feature.toggle(_name, _note, config="model")
feature.flag(
    "--interleave-sliding-window",
    "N is `--window-size N-1,0 --window-attn-skip-freq 2`.",
    status="alias",
    type=int,
)
feature.toggle(
    "--post-norm",
    "The spec decides whether a layer has norms after attention and the MLP, as in MindSpeed-LLM.",
    status="no-effect",
)
feature.flag(
    "--fc-type",
    "`--swiglu` and `--gelu-tanh` decide whether an MLP has a gate.",
    status="no-effect",
    choices=["gate_up", "up_down"],
)
feature.translate(spellings.translate_window)


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    if args.gelu_tanh and (args.swiglu or args.squared_relu or args.quick_geglu):
        yield "--gelu-tanh is one activation among several that are given. Keep one."
    width = args.interleave_sliding_window
    if width is not None and (width < 1 or tuple(args.window_size or ()) != (width - 1, 0)):
        yield "--interleave-sliding-window must be at least 1, and needs no --window-size."


@feature.check_config
def check_numbers(config: Any) -> Iterator[str]:
    for dest in (*NUMBERS, "attn_logit_softcapping"):
        if (value := getattr(config, dest)) is not None and not 0 < value < math.inf:
            yield f"{flag_of(dest)} is {value}. It must be above 0."
    if config.query_pre_attn_scalar and config.multi_latent_attention:
        yield "MLA has a scale of its own. Remove --query-pre-attn-scalar."
    is_upstreams = config.moe_shared_expert_overlap and not WITHOUT_TE.holds()
    if config.activation_func_clamp_value is not None and is_upstreams:
        yield "--moe-shared-expert-overlap may lose the activation's clamp. Remove it."
    if config.output_logit_softcapping and config.mtp_num_layers:
        yield "Megatron would not cap the logits of MTP layers. Remove --mtp-num-layers."


@feature.wrap(
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    "No flag of Megatron's reaches the fields that these options stand for.",
)
def set_fields(original: Callable, self: Any) -> None:
    from mindspeed_adapter.layers.mlp import gelu_tanh

    if self.gelu_tanh:
        self.activation_func, self.gated_linear_unit = gelu_tanh, True
        self.bias_activation_fusion = False
    if self.activation_func_clamp_value is not None:
        self.bias_activation_fusion = False  # Some fusions clamp before the bias, and some never.
    if self.enable_dsa_indexer or self.kv_compress:
        self.hetereogenous_dist_checkpoint = True
    if self.query_pre_attn_scalar:
        self.softmax_scale = self.query_pre_attn_scalar**-0.5
    # It refuses an expert bias under a softmax, which the adapter's router adds.
    is_softmax = self.moe_router_score_function == "softmax"
    with swapped(self, **{"moe_router_enable_expert_bias": False} if is_softmax else {}):
        original()


@feature.wrap(
    "megatron.core.models.common.embeddings.language_model_embedding:LanguageModelEmbedding.forward",
    "It scales the embeddings only under muP.",
)
def scale_embeddings(original: Callable, self: Any) -> Any:
    import torch

    if not self.config.input_embeds_norm:
        return original()
    # transformers rounds the factor to the weights' dtype first.
    factor = torch.tensor(
        self.config.hidden_size**0.5, dtype=self.config.params_dtype, device="cpu"
    )
    return original() * factor.item()


@feature.wrap(
    "megatron.core.models.common.language_module.language_module:LanguageModule._scale_logits",
    "It has no cap.",
)
def cap_logits(original: Callable, self: Any) -> Any:
    from mindspeed_adapter.ops.cross_entropy import soft_cap

    return soft_cap(original(), self.config.output_logit_softcapping)
