"""Small models with experts that transformers trains and writes, and Megatron's names for them.

Nothing here uses the product's tables.
"""

import copy
import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mindspeed_adapter.patching import wrap
from tests.hf.models import (
    TOKENS,
    edit_config,
    edit_tensors,
    tensors,
    train_on,
)
from tests.support import parity
from tests.support.names import to_megatron

LAYERS, HIDDEN, GROUPS, EXPERTS, VOCAB, LENGTH = 2, 32, 2, 8, 60, 14
SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": GROUPS,
    "num_experts_per_tok": 3,
    "vocab_size": VOCAB,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 100.0,
}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 12, "head_dim": 12}
SIGMOID = {"n_routed_experts": EXPERTS, "moe_intermediate_size": 12, "first_k_dense_replace": 1}
GLM = SIGMOID | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}
LATENT = SIGMOID | {
    "num_key_value_heads": 4,
    "q_lora_rank": 14,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 12,
    "v_head_dim": 8,
}
YARN = {"type": "yarn", "original_max_position_embeddings": 16, "mscale": 1.0}
KIMI_YARN = YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale_all_dim": 1.0}
KINDS = {
    "mixtral": ("mixtral", {"num_local_experts": EXPERTS, "sliding_window": 9}),
    "qwen3": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3, sparse and unnormalised": ("qwen3_moe", QWEN | {"decoder_sparse_step": 2}),
    "glm": ("glm4_moe", GLM | {"routed_scaling_factor": 2.5}),
    "kimi": (
        "deepseek_v3",
        LATENT
        | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
        | {"rope_scaling": KIMI_YARN},
    ),
    "deepseek, uncompressed queries": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 0, "n_shared_experts": 2}
        | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 4},
    ),
}
# What Kimi-K2's config.json has beyond the one that transformers writes.
KIMI = {
    "model_type": "kimi_k2",
    "auto_map": {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModel": "modeling_deepseek.DeepseekV3Model",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    },
    "aux_loss_alpha": 0.001,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 0,
    "rope_scaling": KIMI_YARN,
    "rope_theta": 100.0,
    "scoring_func": "sigmoid",
    "seq_aux": True,
    "topk_method": "noaux_tc",
}
FROZEN_BIAS = "--moe-router-bias-update-rate 0"  # transformers never updates it.
SCRATCH = tempfile.TemporaryDirectory()


def build(kind, **entries):
    model_type, own = KINDS[kind]
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | own | entries))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_config(config, **eager)


def save(model, kind, folder):
    model.save_pretrained(folder)
    if kind == "kimi":
        edit_config(folder, drop=["rope_parameters"], **KIMI)
    return folder


@functools.cache
def trained(kind):
    """The untrained model's folder, which tests must not change, and its `parity.Reference`."""
    return train(build(kind), kind, LENGTH)


def train(model, kind, length, extra_loss=None, write=None, rename=to_megatron):
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))

    # `parity` draws norms' weights around 1. Where a norm adds 1 itself, each would double.
    weights = (x for name, x in model.named_parameters() if "norm" in name and "weight" in name)
    offsets = [x for x in weights if not x.any()]

    def centre(model):
        for weight in offsets:
            weight.data -= 1
        for name, weight in model.named_parameters():
            # Residual streams that are nearly equal would leave their weights no gradient.
            if name.endswith("_hc.base"):
                weight.data *= 20

    def save_first(batch):
        if not any(folder.iterdir()):
            write(model, folder) if write else save(model, kind, folder)
        return extra_loss(batch) if extra_loss else 0

    expected = parity.reference(model, rename, FROZEN_BIAS, length, save_first, adjust=centre)
    return folder, dataclasses.replace(expected, is_loaded=True)


def with_prediction_layer(kind, folder):
    """Save a model as DeepSeek and GLM publish one. Returns its tensors under Megatron's names."""
    torch.manual_seed(1)
    model, last = build(kind, num_hidden_layers=LAYERS + 1), f"model.layers.{LAYERS}"
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.1)
    save(model, kind, folder)
    own = {name: torch.randn(HIDDEN) for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj"] = torch.randn(HIDDEN, 2 * HIDDEN)
    copies = {
        "embed_tokens": model.model.embed_tokens.weight,
        "shared_head.head": model.lm_head.weight,
    }
    edit_tensors(
        folder, {f"{last}.{name}.weight": x.detach() for name, x in (own | copies).items()}
    )
    edit_config(folder, num_hidden_layers=LAYERS, num_nextn_predict_layers=1)
    own["final_layernorm"] = own.pop("shared_head.norm")
    return {f"mtp.layers.0.{name}.weight": x for name, x in own.items()} | {
        name.replace(f"decoder.layers.{LAYERS}", "mtp.layers.0.mtp_model_layer"): x
        for name, x in to_megatron(model.state_dict()).items()
    }


def config_only(source, folder):
    """With this as `--hf-model`, the weights can have come only from `--load`."""
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def in_bfloat16(source, folder):
    """As published: everything but the routers' biases."""
    shutil.copytree(source, folder)
    edit_tensors(
        folder, {n: x.bfloat16() for n, x in tensors(source).items() if "e_score" not in n}
    )
    edit_config(folder, dtype="bfloat16")
    return folder


def require_start(wanted):
    """On a rank: fail unless the product itself has loaded exactly these tensors."""

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="A probe.")
    def compare(original, *args, **kwargs):
        result = original(*args, **kwargs)
        for (name, _), tensor in parity.named_globally(result[0]):
            assert torch.equal(tensor, parity.local_part(wanted[name], tensor, name)), name
        return result


def from_folder(kind):
    """The reference, for a run that loads the published files."""
    folder, expected = trained(kind)
    return dataclasses.replace(expected, flags=f"{expected.flags} --hf-model {folder}")


TEXT = TOKENS % VOCAB


def start_from(wanted, flags):
    require_start(wanted)
    train_on(TEXT, flags)
