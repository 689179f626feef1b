"""Checkpoints with MLA and experts, as MindSpeed-LLM's converter lays them out.

Nothing here uses the adapter's saver or its Hugging Face tables.
"""

import re
from argparse import Namespace

import torch

from tests.hf.moe_models import EXPERTS, LATENT, LAYERS, SIZES

HEADS, PLAIN = SIZES["num_attention_heads"], LATENT["qk_nope_head_dim"]
RENAMED = {
    ".mtp_model_layer.": ".transformer_layer.",
    "layers.0.final_layernorm": "final_layernorms.0",
}
OLDER = {
    "linear_q_up_proj": "linear_qb",
    "linear_kv_up_proj": "linear_kvb",
    "kv_layernorm": "k_layernorm",
}
SPLIT = {"q_up_proj": ("qk_nope", "qk_rope"), "kv_up_proj": ("kv_nope", "v")}


def piece(name, whole, rank, size):
    if "linear_fc1" in name:  # Each rank has its own gate rows, then its own up rows.
        return torch.cat(whole.chunk(2 * size)[rank::size])
    return whole.chunk(size, int("linear_proj" in name or "linear_fc2" in name))[rank]


def dense_part(whole, rank, size, mm_split):
    """One down-projection for the queries, the KV latent and the rotary key, whole on each rank."""
    weights = {}
    for name, tensor in whole.items():
        if "local_experts" in name or re.search("linear_q_(down_)?proj", name):
            continue
        if "linear_kv_down_proj" in name:
            q = whole.get(
                name.replace("kv_down", "q_down"), whole.get(name.replace("kv_down", "q"))
            )
            weights[name.replace("kv_down_proj", "qkv")] = torch.cat((q, tensor))
        elif mm_split and (kind := re.search("(q|kv)_up_proj", name)):
            halves = tensor.unflatten(0, (HEADS, -1)).tensor_split([PLAIN], 1)
            for half, x in zip(SPLIT[kind[0]], halves, strict=True):
                weights[name.replace(kind[0], half)] = x.flatten(0, 1).chunk(size)[rank]
        else:
            is_whole = "norm" in name or "router" in name
            weights[name] = tensor if is_whole else piece(name, tensor, rank, size)
    return weights


def expert_part(whole, numbers, rank, size, grouping):
    weights = {}
    for module in [
        name.replace("router.weight", "experts") for name in whole if "router.w" in name
    ]:
        for n in (1, 2):
            names = [f"{module}.local_experts.{expert}.linear_fc{n}.weight" for expert in numbers]
            own = [piece(name, whole[name], rank, size) for name in names]
            if grouping == "stacked":
                shape = (own[0].shape[1], -1) if n == 1 else (-1, own[0].shape[0])
                weights[f"{module}.weight{n}"] = torch.stack([x.t() for x in own]).view(shape)
            else:
                weights |= {f"{module}.linear_fc{n}.weight{i}": x for i, x in enumerate(own)}
    return weights


def write(folder, whole, tp=1, pp=1, ep=1, etp=1, grouping="stacked", **options):
    """`extended` is `--moe-tp-extend-ep`. `says` adds to the arguments, and None stores none."""
    mm_split, older, extended = map(options.get, ("mm_split", "older", "extended"))
    says = options.get("says", {"moe_tp_extend_ep": True} if extended else {})
    has_depths = any(name.startswith("mtp.") for name in whole)
    renamed = RENAMED | (OLDER if older else {})
    renamed |= {"decoder.final_layernorm": "final_layernorm"} if has_depths else {}
    args = Namespace(
        num_layers=LAYERS,
        mtp_num_layers=int(has_depths),
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        **says or {},
    )
    pairs = [(t, e) for t in range(tp) for e in range(ep) if etp == tp or t == e % tp]
    for stage in range(pp):
        held = stage_part(whole, stage, pp)
        for t, e in pairs:
            numbers = range(e * EXPERTS // ep, (e + 1) * EXPERTS // ep)
            weights = dense_part(held, t, tp, mm_split)
            if extended:
                count = len(numbers) // tp
                weights |= expert_part(held, numbers[t * count : (t + 1) * count], 0, 1, grouping)
            else:
                weights |= expert_part(held, numbers, t % etp, etp, grouping)
            for ours, theirs in renamed.items():
                weights = {name.replace(ours, theirs): x.clone() for name, x in weights.items()}
            name = f"mp_rank_{t:02d}" + f"_{stage:03d}" * (pp > 1) + f"_{e:03d}" * (ep > 1)
            path = folder / "iter_0000001" / name / "model_optim_rng.pt"
            path.parent.mkdir(parents=True)
            state = {"args": args, "checkpoint_version": 3.0, "iteration": 1, "model": weights}
            if says is None:
                del state["args"]
            torch.save(state, path, pickle_protocol=4)
    (folder / "latest_checkpointed_iteration.txt").write_text("1")
    return folder


def stage_part(whole, stage, stages):
    count, weights = LAYERS // stages, {}
    for name, tensor in whole.items():
        if layer := re.match(r"decoder\.layers\.(\d+)(.*)", name):
            if int(layer[1]) // count == stage:
                weights[f"decoder.layers.{int(layer[1]) % count}{layer[2]}"] = tensor
        elif stage == (0 if name.startswith("embedding") else stages - 1):
            weights[name] = tensor
    return weights
