"""Freezing a model, and adapting the linear layers that `lora_target_modules` names."""

import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.te.grouped import TEGroupedLinear
from mindspeed_adapter.lora.linear import LINEARS, adapt
from mindspeed_adapter.messages import log_rank_0, script_flag

# MindSpeed-LLM's MLA has these in one `linear_qkv`.
LATENT = ("linear_q_proj", "linear_q_down_proj", "linear_kv_down_proj")

OF_TRANSFORMERS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), "linear_qkv"),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), "linear_fc1"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_qkvz", "in_proj_z"), "in_proj"),
    "o_proj": "linear_proj",
    "down_proj": "linear_fc2",
    "q_a_proj": "linear_q_down_proj",
    "q_b_proj": "linear_q_up_proj",
    "kv_a_proj_with_mqa": "linear_kv_down_proj",
    "kv_b_proj": "linear_kv_up_proj",
}
JOINED = ({"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"})

# The names in this rank's virtual stages so far. A stage need not have every target.
_seen: set[str] = set()


def add_adapters(model: Any) -> None:
    """`model` is one pipeline stage of a GPT or hybrid model. A collective over the pipeline."""
    config = model.config
    model.requires_grad_(False)
    if not model.vp_stage:
        _seen.clear()
    for number, name, linear, suffix in _linears(model):
        _seen.add(name)
        if any(_matches(name, target) for target in config.lora_target_modules):
            # Megatron gives each pipeline stage a seed of its own.
            start = script_flag("seed") or torch.initial_seed()
            seed = zlib.crc32(f"{start} {number} {name}".encode())
            sizes = _partition_sizes(name, getattr(linear, f"weight{suffix}"), config)
            adapt(linear, config, sizes, seed, suffix)
    for module in model.modules():
        if hasattr(module, "expert_bias"):  # An adapter could not carry its updates.
            module.frozen_expert_bias = True
    if hasattr(model, "embedding"):
        # Recomputation runs a layer's backward only if the layer's input needs a gradient.
        model.embedding.register_forward_hook(_needing_gradient)
    if (model.vp_stage or 0) + 1 >= (config.virtual_pipeline_model_parallel_size or 1):
        _check_targets(config.lora_target_modules, model.pg_collection.pp)


def _needing_gradient(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.requires_grad_() if torch.is_grad_enabled() else output


def _linears(model: Any) -> Iterator[tuple[int, str, Any, str]]:
    """Each one's layer number, its name among local layers, its module, and its suffix there."""
    for layer in model.decoder.layers:
        for name, module in layer.named_modules():
            if isinstance(module, LINEARS) and ".indexer." not in name:  # It stays frozen.
                yield layer.layer_number, _with_global_expert(name, layer), module, ""
            elif isinstance(module, TEGroupedLinear):
                for _, suffix in module.experts(slice(None)):
                    own = name.replace(".linear_", f".local_experts.{suffix}.linear_")
                    yield layer.layer_number, _with_global_expert(own, layer), module, suffix


def _with_global_expert(name: str, layer: Any) -> str:
    indices = getattr(getattr(layer, "mlp", None), "local_expert_indices", ())
    return re.sub(r"(?<=local_experts\.)\d+", lambda found: str(indices[int(found[0])]), name)


def _matches(name: str, target: str) -> bool:
    """A target is a layer's name, after any of the modules that hold it: `experts.linear_fc1`."""
    if target in ("all", "all-linear"):
        return True
    *holders, last = target.split(".")
    last = OF_TRANSFORMERS.get(last, last)
    *path, own = name.split(".")
    return (own == last or (last == "linear_qkv" and own in LATENT)) and set(holders) <= set(path)


def _partition_sizes(name: str, weight: Any, config: Any) -> list[int]:
    if name.endswith("linear_fc1") and config.gated_linear_unit:
        return [len(weight) // 2] * 2
    return list(getattr(weight, "partition_sizes", ()))


def _check_targets(targets: list[str], pipeline: dist.ProcessGroup) -> None:
    stages: list[Any] = [_seen] * pipeline.size()
    if pipeline.size() > 1:
        dist.all_gather_object(stages, _seen, pipeline)
    names = set().union(*stages)
    for group in (group for group in JOINED if set() < group & {*targets} < group):
        log_rank_0(f"{', '.join(sorted(group))} are one layer here, so LoRA adapts them all.")
    if unmatched := [t for t in targets if not any(_matches(name, t) for name in names)]:
        available = sorted({name.rpartition(".")[2] for name in names})
        raise AdapterError(
            f"--lora-target-modules {' '.join(unmatched)} matches no layer. The model has: "
            f"{' '.join(available) or 'none that LoRA can adapt'}."
        )
