"""Writing a LoRA checkpoint's factors as a PEFT adapter."""

import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import files
from mindspeed_adapter.hf.adapters import Merged
from mindspeed_adapter.messages import logger
from mindspeed_adapter.models.weights import Joining, WeightMapping

CONFIG = "adapter_config.json"
EXPERT = re.compile(r"decoder\.layers\.(\d+)\.mlp\.experts\.local_experts\.\d+\.(linear_fc[12])")
STACKED = {"linear_fc1": "gate_up_proj", "linear_fc2": "down_proj"}

Pair = tuple[Tensor, Tensor]


def write_adapter(
    checkpoint: Merged, weights: list[WeightMapping], folder: Path, dtype: str | None
) -> None:
    modules: dict[str, Pair] = {}
    experts: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for name, factors in checkpoint.adapted(weights).items():
        if not factors[0].peft_adapts:
            raise AdapterError(f"PEFT cannot adapt {name}. Export without --adapter.")
        A, B = (checkpoint.stored.read(factor) for factor in factors)
        if expert := EXPERT.match(name):
            experts[f"model.layers.{expert[1]}.mlp.experts", STACKED[expert[2]]].append((A, B))
            continue
        # Megatron joins projections that PEFT keeps apart. Each gets a copy of their one A.
        for part, rows in Joining().add(factors[1], B).items():
            modules[part.removesuffix(".weight")] = (A, rows)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": checkpoint.home,
        "r": checkpoint.rank,
        "lora_alpha": checkpoint.args.lora_alpha,
        "inference_mode": True,
        "target_modules": list(modules),
        "target_parameters": [".".join(key) for key in experts] or None,
    }
    files.write_json(folder / CONFIG, config)

    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": x.to(
            getattr(torch, dtype) if dtype else x.dtype, copy=True
        ).contiguous()
        for module, pair in (modules | _stacked(experts)).items()
        for letter, x in zip("AB", pair, strict=True)
    }
    save_file(tensors, path := folder / "adapter_model.safetensors", {"format": "pt"})
    path.chmod((folder / CONFIG).stat().st_mode)
    if checkpoint.base_checkpoint:
        logger.warning(
            f"The adapter fits the weights of {checkpoint.base_checkpoint}. If those were trained "
            "further than the original model, export them too, as its base."
        )


def _stacked(experts: dict[tuple[str, str], list[Pair]]) -> dict[str, Pair]:
    """transformers holds a layer's experts in two tensors, and PEFT wraps their module for each.

    A: [E * r, in], by expert. B: [out, r * E], by rank.
    """
    stacked = {}
    for (module, parameter), pairs in experts.items():
        is_inner = parameter == "gate_up_proj" and (module, "down_proj") in experts
        A, B = zip(*pairs, strict=True)
        stacked[module + ".base_layer" * is_inner] = (torch.cat(A), torch.stack(B, -1).flatten(1))
    return stacked
