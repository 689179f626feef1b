"""Tiny Qwen3.5, GPT-OSS, GLM-5 and DeepSeek models, at sizes that nothing divides.

Windows, clamps and top-k are small enough to bite.
"""

import copy
import functools
import re
import sys
from dataclasses import replace

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hf import moe_models

LENGTH, COEFFICIENT = 24, 0.7
SIZES = {name: x for name, x in moe_models.SIZES.items() if name != "rope_theta"}
SIZES |= {"num_hidden_layers": 4, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", *["linear_attention"] * 2],
    # A head's output is near 0 wherever q is across k. Its norm would then magnify rounding, and at
    # 1e-6 transformers' own gradients move by 7e-5 when the weights move by half a step of fp32.
    "rms_norm_eps": 1e-3,
    "head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": ROPE | {"mrope_section": [1, 1, 1], "mrope_interleaved": True},
}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
# With few heads, ReLU's zeros would tie.
INDEXER = {"index_topk": 7, "index_n_heads": 30, "index_head_dim": 14, "q_lora_rank": 14}
INDEXER |= {"num_nextn_predict_layers": 0}
SPARSE = moe_models.LATENT | INDEXER | {"kv_lora_rank": 11}
V4 = {
    "num_key_value_heads": 1,
    "head_dim": 10,
    "partial_rotary_factor": 0.6,
    "o_groups": 2,
    "o_lora_rank": 7,
    "sliding_window": 5,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rate_hca": 7,
    "index_topk": 3,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 7,
    "num_hash_layers": 1,
    "n_routed_experts": 8,
    "moe_intermediate_size": 12,
    "intermediate_size": 12,
    "swiglu_limit": 0.6,
    "rope_theta": 100.0,
    "compress_rope_theta": 300.0,
    "rope_parameters": YARN,
}
CONFIGS = {
    "qwen3_5_text": DELTA | {"tie_word_embeddings": True, "num_experts_per_tok": None},
    "qwen3_5_moe_text": DELTA | EXPERTS | {"rope_parameters": DELTA["rope_parameters"] | YARN},
    "qwen3_next": DELTA
    | EXPERTS
    | {"rope_parameters": ROPE, "linear_conv_kernel_dim": 9}
    | {"mlp_only_layers": [2], "num_nextn_predict_layers": 0},
    "gpt_oss": {"head_dim": 12, "num_local_experts": 4, "sliding_window": 5, "swiglu_limit": 0.6}
    | {"rope_parameters": YARN | {"rope_theta": 150.0, "truncate": False}},
    "deepseek_v32": SPARSE
    | {"n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
    | {"rope_parameters": YARN | {"rope_theta": 100.0, "mscale": 1.5, "mscale_all_dim": 0.5}},
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"] * 2, "index_topk": 5},
    "deepseek_v4": INDEXER | V4,
}


def build(kind, **entries):
    given = copy.deepcopy(SIZES | CONFIGS[kind] | entries)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **given), **eager)


class IndexerLoss:
    """DeepSeek-V3.2's report, equation 4. transformers never trains an indexer.

    The target is the attention that the chosen keys get, summed over the heads and normalised.
    """

    def __init__(self, model):
        self.losses = []
        for layer in model.model.layers:
            layer.self_attn.register_forward_hook(self.add, with_kwargs=True)

    def add(self, attention, args, given, output):
        x = (args[0] if args else given["hidden_states"]).detach()
        compressor = getattr(attention, "compressor", None)
        if (indexer := getattr(compressor or attention, "indexer", None)) is None:
            return
        q, k, w = (self.of_blocks if compressor else self.of_tokens)(attention, indexer, x, given)
        scores = torch.einsum("bsh,bsht->bst", w, torch.einsum("bshd,btd->bsht", q, k).relu())
        scores = scores / (q.shape[2] * q.shape[3]) ** 0.5
        target = output[1].detach().sum(1)[..., -k.shape[1] :]
        for row, wanted in zip(scores.flatten(0, 1), target.flatten(0, 1), strict=True):
            p = wanted[wanted > 0] / wanted.sum()
            divergence = (p * (p.log() - row[wanted > 0].log_softmax(0))).sum()
            self.losses.append(divergence / x.shape[:2].numel())

    def of_tokens(self, attention, indexer, x, given):
        modeling = sys.modules[type(indexer).__module__]
        is_glm = "glm" in modeling.__name__
        turn = getattr(modeling, "apply_rotary_pos_emb" + "_interleave" * is_glm)
        latent, width = attention.q_a_layernorm(attention.q_a_proj(x)), attention.qk_rope_head_dim
        q = indexer.wq_b(latent.detach()).unflatten(2, (indexer.n_heads, -1))
        k = indexer.k_norm(indexer.wk(x))[:, :, None]
        turned = turn(
            q[..., :width], k[..., :width], *given["position_embeddings"], unsqueeze_dim=2
        )
        q, k = (torch.cat((a, b[..., width:]), -1) for a, b in zip(turned, (q, k), strict=True))
        return q, k[:, :, 0], indexer.weights_proj(x)

    def of_blocks(self, attention, indexer, x, given):
        found = []
        hook = indexer.scorer.register_forward_pre_hook(lambda _, inputs: found.extend(inputs))
        latent = attention.q_a_norm(attention.q_a_proj(x)).detach()
        indexer(x, latent, given["position_ids"], given["attention_mask"]["compression"])
        hook.remove()
        return *found[:2], indexer.scorer.weights_proj(x)

    def __call__(self, batch):
        total, self.losses = sum(self.losses), []
        return COEFFICIENT * total


def publish(kind, model, folder):
    if kind != "deepseek_v4":  # There, it would mix transformers' names with DeepSeek's.
        return model.save_pretrained(folder)
    found = {}
    for name, x in model.state_dict().items():
        for pattern, new in V4_NAMES.items():
            name = re.sub(pattern, new, name)
        if ".experts." not in name:
            found[name] = x
            continue
        stem, _, last = name.rpartition(".")
        for expert, whole in enumerate(x):
            parts = (
                {"w2": whole}
                if last == "down_proj"
                else dict(zip(("w1", "w3"), whole.chunk(2), strict=True))
            )
            found |= {f"{stem}.{expert}.{each}.weight": part for each, part in parts.items()}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file({name: x.clone() for name, x in found.items()}, folder / "model.safetensors")


V4_NAMES = {
    r"^model\.|lm_|_tokens|scorer\.": "",
    r"hc_head\.hc": "hc_head",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    r"self_attn\.kv_norm": "attn.KV",
    r"compressor\.indexer\.(?=[qw])": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"([qo]_[ab]|kv)_proj": r"w\1",
    r"(compressor\.)gate_proj": r"\1wgate",
    **{"kv_norm": "norm", "KV": "kv_norm", "q_a_norm": "q_norm", "position_bias": "ape"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "mlp": "ffn"},
    **{"self_attn": "attn", "sinks": "attn_sink", "e_score_correction_": ""},
    **{f"ts.{a}_proj.w": f"ts.w{n}.w" for n, a in enumerate(("gate", "down", "up"), 1)},
}  # fmt: skip


@functools.cache
def trained(kind):
    model = build(kind)
    save = functools.partial(publish, kind)
    return moe_models.train(
        model, kind, LENGTH, IndexerLoss(model) if has_indexer(kind) else None, save
    )


def has_indexer(kind):
    return "index_topk" in CONFIGS[kind]


def flags(kind):
    return f"--indexer-loss-coeff {COEFFICIENT}" if has_indexer(kind) else "--linear-chunk-size 5"


def reference(kind):
    folder, expected = trained(kind)
    return replace(expected, flags=f"{expected.flags} --hf-model {folder} {flags(kind)}")
