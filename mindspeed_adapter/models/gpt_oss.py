"""GPT-OSS: attention with sinks, and clamped experts with biases."""

from argparse import Namespace
from dataclasses import replace
from functools import partial

from torch import Tensor

from mindspeed_adapter.models import converters, decoder, moe_converters
from mindspeed_adapter.models.llama import LLAMA
from mindspeed_adapter.models.weights import View, WeightMapping

COLUMNS = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}


def _pick(projection: str, x: Tensor) -> Tensor:
    """An expert's matrix is [in, out], and its gate and up projections take alternate columns."""
    return x[..., COLUMNS[projection]].t()


def _experts(args: Namespace) -> decoder.Weights:
    for weight in decoder.experts(args):
        if not weight.stack:
            yield weight.renamed(lambda name: name.replace("mlp.gate.", "mlp.router."))
            continue
        shape, views = (args.num_experts, *weight.shape[::-1]), {}
        for name in weight.parts:
            *_, expert, module, kind = name.split(".")
            tensor = "down_proj" if module == "down_proj" else "gate_up_proj"
            tensor = f"mlp.experts.{tensor}{'_bias' * (kind == 'bias')}"
            views[name] = View(
                tensor, shape, partial(_pick, module.removesuffix("_proj")), int(expert)
            )
        yield replace(weight, views=views, peft_adapts=False)
    yield WeightMapping("mlp.router.bias", {"mlp.router.bias": (args.num_experts,)})


GPT_OSS = LLAMA.derive(
    "gpt_oss",
    "GptOssForCausalLM",
    config_mapping={
        "ffn_hidden_size": None,
        "num_experts": "num_local_experts",
        "moe_ffn_hidden_size": "intermediate_size",
        "moe_router_topk": "num_experts_per_tok",
        "activation_func_clamp_value": "swiglu_limit",
    },
    fixed={
        "swiglu": False,
        "quick_geglu": True,
        "glu_linear_offset": 1.0,
        "add_bias_linear": True,
        "add_qkv_bias": True,
        "softmax_type": "learnable",
    },
    converters=(
        *(converters.ROPE, converters.HEAD_SIZE, converters.TIED, converters.LAYER_WINDOWS),
        moe_converters.NORMALISED_SOFTMAX,
        converters.only("attention_bias", True),
        converters.only("swiglu_alpha", 1.702),
    ),
    weights=partial(decoder.weights, experts=_experts),
)
