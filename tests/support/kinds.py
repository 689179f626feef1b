"""A tiny model of each of these families, trained by transformers and saved as it is published.

transformers lacks Ling 2, which is its GLM-4.5 under other names, and PLM, which is its DeepSeek-V2
with another MLP. Nothing here uses the product's tables.
"""

import copy
import functools
import json
import re
from dataclasses import replace

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hf import moe_models
from tests.hf.models import tensors
from tests.support import names, parity

LENGTH, AUX, DEVICE, COMM = 24, 0.3, 0.5, 0.7
SIZES = moe_models.SIZES | {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
LATENT = {n: x for n, x in moe_models.LATENT.items() if n not in moe_models.SIGMOID}
V2 = moe_models.LATENT | {"n_routed_experts": 12, "num_experts_per_tok": 4}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.2, 1.5],
    "long_factor": [1.1, 3.0, 7.0],
}
PHI = {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "sliding_window": 9}
NEMOTRON = {
    **{"head_dim": 12, "mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 2},
    **{"ssm_state_size": 5, "chunk_size": 7, "conv_kernel": 3, "layer_norm_epsilon": 1e-3},
    **{"use_mamba_kernels": False, "num_hidden_layers": 4},
}
CONFIGS = {
    "longcat_flash": LATENT
    | {"num_hidden_layers": 8, "head_dim": 12, "n_routed_experts": 8, "zero_expert_num": 5}
    | {"expert_ffn_hidden_size": 12},
    "glm": {"head_dim": 12, "attention_bias": False},
    "glm4": {"head_dim": 12},
    # Megatron would score a group by its best 2.
    "deepseek_v2": V2
    | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
    | {"routed_scaling_factor": 3.0, "num_hidden_layers": 4},
    "deepseek_v2, lite": V2 | {"q_lora_rank": None, "rope_scaling": moe_models.KIMI_YARN},
    "qwen2_moe": moe_models.QWEN
    | {"shared_expert_intermediate_size": 20, "use_sliding_window": True, "sliding_window": 5},
    # Megatron would score a group by its best 1.
    "bailing_moe": moe_models.GLM
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
    "hy_v3": moe_models.QWEN | {"num_shared_experts": 2},
    "minimax_m2": {"num_local_experts": 8, "head_dim": 12, "rotary_dim": 6},
    "seed_oss": {"head_dim": 12, "attention_dropout": 0.0, "residual_dropout": 0.0},
    "phi3": PHI | {"original_max_position_embeddings": LENGTH - 1},
    "phi3, short": PHI | {"original_max_position_embeddings": LENGTH},
    "gemma3_text": {"head_dim": 12, "sliding_window": 5, "query_pre_attn_scalar": 3}
    | {"num_hidden_layers": 4, "sliding_window_pattern": 3, "rope_local_base_freq": 7.0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "nemotron_h": NEMOTRON
    | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 8, "moe_intermediate_size": 12}
    | {"moe_shared_expert_intermediate_size": 20, "moe_latent_size": 10}
    | {"routed_scaling_factor": 2.5},
    "nemotron_h, dense": NEMOTRON | {"hybrid_override_pattern": "M*-M"},
    "plm": V2 | {"q_lora_rank": None, "first_k_dense_replace": 9, "tie_word_embeddings": True},
}
STAND_INS = {"bailing_moe": "glm4_moe", "plm": "deepseek_v2"}
OWN_CODE = {
    "bailing_moe": "modeling_bailing_moe_v2.BailingMoeV2ForCausalLM",
    "plm": "modeling_plm.PLMForCausalLM",
}
LING = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "o_proj": "dense",
    "q_norm": "query_layernorm",
    "k_norm": "key_layernorm",
    "e_score_correction_bias": "expert_bias",
}


def build(kind, **entries):
    model_type = STAND_INS.get(kind, kind.partition(",")[0])
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | CONFIGS[kind] | entries))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, **eager)
    for mlp in (layer.mlp for layer in model.model.layers) if kind == "plm" else ():
        del mlp.gate_proj
        mlp.forward = lambda x, mlp=mlp: mlp.down_proj(mlp.up_proj(x).relu().square())
    return model


def renamed(found, table):
    def rename(name):
        return functools.reduce(lambda x, pair: re.sub(*pair, x), table.items(), name)

    return {rename(name): x for name, x in found.items()}


def publish(kind, model, folder):
    model.save_pretrained(folder)
    if kind not in STAND_INS:
        return
    config, (module, architecture) = model.config.to_dict(), OWN_CODE[kind].split(".")
    kept = [*SIZES, "tie_word_embeddings", "hidden_act"]
    if kind == "plm":
        entries = {name: config.get(name) for name in (*kept, *LATENT)} | {"hidden_act": "relu2"}
    else:
        kept += ["head_dim", "use_qk_norm", "n_group", "topk_group", "routed_scaling_factor"]
        kept += ["moe_intermediate_size", "first_k_dense_replace"]
        entries = {name: config.get(name) for name in kept} | {"partial_rotary_factor": 0.5}
        entries |= {"num_experts": 12, "num_shared_experts": 1, "use_qkv_bias": True}
        found = renamed(tensors(folder), LING)
        for name in [name for name in found if ".q_proj." in name]:
            qkv = [found.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            found[name.replace("q_proj", "query_key_value")] = torch.cat(qkv)
        save_file(found, folder / "model.safetensors", {"format": "pt"})
    entries |= {"model_type": kind, "architectures": [architecture], "dtype": "float32"}
    entries |= {"rope_theta": 100.0, "auto_map": {"AutoModelForCausalLM": OWN_CODE[kind]}}
    (folder / "config.json").write_text(json.dumps(entries))
    (folder / f"{module}.py").write_text("raise SystemExit('This is never run.')\n")


def _longcat(found):
    """Three ordinary layers have all of one's tensors between them."""

    def ordinary(pattern, table):
        own = renamed({n: x for n, x in found.items() if re.search(pattern, n)}, table)
        return names.to_megatron(own)

    first = {r"(attn|layernorm)\.0": r"\1", r"router\.(classifier\.)?": "gate."}
    second = {r"(attn|layernorm)\.1": r"\1", r"mlps\.1": "mlp"}
    return (
        ordinary(r"^(?!.*(mlps\.\d|attn\.1|layernorm\.1))", first)
        | renamed(ordinary(r"mlps\.0", {r"mlps\.0": "mlp"}), {r"\.mlp": ".dense_mlp"})
        | renamed(ordinary(r"(mlps|attn|layernorm)\.1", second), {r"layers\.\d+": r"\g<0>.second"})
    )


def _nemotron(found):
    ours = {}
    for name in [name for name in found if ".mixer.experts." in name]:
        stem, last = name.split(".mixer.experts.")
        for expert, x in enumerate(found.pop(name)):
            ours[f"{stem}.mlp.experts.local_experts.{expert}.{last}.weight"] = x
    for name in [name for name in found if ".q_proj." in name]:
        qkv = [found.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        by_group = torch.cat([x.unflatten(0, (names.QUERY_GROUPS, -1)) for x in qkv], 1)
        ours[name.replace("mixer.q_proj", "self_attention.linear_qkv")] = by_group.flatten(0, 1)
    for name in [name for name in found if re.fullmatch(r"model\.layers\.\d+\.norm\.weight", name)]:
        if name.replace("norm.weight", "mixer.A_log") not in found:
            is_attention = name.replace("norm", "mixer.o_proj") in found
            norm = "input_layernorm" if is_attention else "pre_mlp_layernorm"
            ours[name.replace("norm", norm)] = found.pop(name)
    table = {
        **{r"model\.embeddings": "embedding.word_embeddings", "lm_head": "output_layer"},
        **{r"^model\.": "decoder.", "norm_f": "final_norm", r"conv1d\.": "conv1d_"},
        **{"mixer.o_proj": "self_attention.linear_proj", "mixer.gate": "mlp.router"},
        **{"mixer.(?=shared|fc|up|down)": "mlp.", "e_score_correction": "expert"},
        **{"up_proj": "linear_fc1", "down_proj": "linear_fc2"},
    }
    return renamed(found | ours, table)


def to_megatron(kind, found):
    if kind == "longcat_flash":
        return _longcat(found)
    if kind.startswith("nemotron_h"):
        return _nemotron(found)
    if kind == "plm":
        mlps = {name: found.pop(name) for name in list(found) if ".mlp." in name}
        table = {"model": "decoder", "up_proj": "linear_fc1", "down_proj": "linear_fc2"}
        return names.to_megatron(found) | renamed(mlps, table)
    for name in [name for name in found if re.search(r"(qkv|gate_up)_proj\.weight", name)]:
        x, stem = found.pop(name), name.rsplit(".", 2)[0]
        parts = zip(("gate", "up"), x.chunk(2), strict=True)
        if "qkv" in name:
            parts = zip("qkv", x.split([len(x) // n for n in (2, 4, 4)]), strict=True)
        found |= {f"{stem}.{part}_proj.weight": rows for part, rows in parts}
    table = {"mlp.e_score": "mlp.gate.e_score"}
    if kind == "glm4":
        table |= {"post_attention_l": "pre_feedforward_l", "post_self_attn": "post_attention"}
        table |= {"post_mlp": "post_feedforward"}
    return names.to_megatron(renamed(found, table))


class BalanceLosses:
    """DeepSeek-V2's report, equations 23 to 31, for each sample. transformers has none of them."""

    def __init__(self, model):
        self.config, self.losses = model.config, []
        for layer in model.model.layers[1:]:
            layer.mlp.gate.register_forward_hook(self.add)

    def add(self, router, _, output):
        experts, groups = self.config.n_routed_experts, self.config.n_group
        scores = output[0].softmax(-1).view(parity.MICRO_BATCH, LENGTH, experts)
        chosen = F.one_hot(output[2], experts).sum(1).view_as(scores)
        f, p = chosen.sum(1) * experts / (router.top_k * LENGTH), scores.mean(1)
        f_of_group, p_of_group = (x.unflatten(1, (groups, -1)) for x in (f, p))
        sent = chosen.unflatten(2, (groups, -1)).any(3).sum(1)
        sent = sent * groups / (self.config.topk_group * LENGTH)
        device = (f_of_group.mean(2) * p_of_group.sum(2)).sum(1)
        comm = (sent * p_of_group.sum(2)).sum(1)
        self.losses.append((AUX * (f * p).sum(1) + DEVICE * device + COMM * comm).mean())

    def __call__(self, batch):
        total, self.losses = sum(self.losses), []
        return total


BALANCING = f"""
    --moe-router-load-balancing-type group_limited_greedy --seq-aux --moe-aux-loss-coeff {AUX}
    --moe-device-level-aux-loss-coeff {DEVICE} --moe-comm-aux-loss-coeff {COMM}
"""


@functools.cache
def trained(kind):
    """The untrained model's folder, which tests must not change, and its `parity.Reference`."""
    model = build(kind)
    extra = BalanceLosses(model) if kind == "deepseek_v2" else None
    save, rename = (functools.partial(x, kind) for x in (publish, to_megatron))
    return moe_models.train(model, kind, LENGTH, extra, save, rename)


def reference(kind):
    folder, expected = trained(kind)
    flags = f"{expected.flags} --hf-model {folder} {BALANCING * (kind == 'deepseek_v2')}"
    return replace(expected, flags=flags)
