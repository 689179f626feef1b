"""From config.json to a family and its settings, and back."""

import json
import math
from argparse import Namespace
from typing import Any

from mindspeed_adapter.data.model_config import decode_config
from mindspeed_adapter.errors import AdapterError, require_version
from mindspeed_adapter.hf import deepseek, fp8, llama, mamba, moe
from mindspeed_adapter.hf.options import require
from mindspeed_adapter.hf.settings import differences, spell
from mindspeed_adapter.hf.table import Family

# A model that was trained from scratch is exported as the first of these that can express it.
DENSE = (llama.LLAMA, llama.MISTRAL, llama.QWEN2, llama.QWEN3)
WITH_EXPERTS = (moe.MIXTRAL, moe.QWEN3_MOE, moe.GLM4_MOE, deepseek.DEEPSEEK_V3)
FAMILIES = {family.model_type: family for family in (*DENSE, *WITH_EXPERTS, mamba.MAMBA2)}
RENAMED = {"kimi_k2": "deepseek_v3"}  # transformers knows only the second name.
ORIGIN_VERSION = 1


def read_origin(arguments: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint's arguments remember of the model that its run started from, if any."""
    origin = arguments.get("hf_origin") or {}
    require_version(origin, ORIGIN_VERSION)
    return origin


def own_code(entries: dict[str, Any]) -> str | None:
    """The model class that a config.json asks transformers to import from the model's folder."""
    classes = entries.get("auto_map") or ()
    if "AutoModelForCausalLM" not in classes:
        return None
    return str(classes["AutoModelForCausalLM"] if isinstance(classes, dict) else classes)


def plain_config(entries: dict[str, Any]) -> dict[str, Any]:
    """The config.json of the same model, unquantized and on transformers' own code."""
    dropped = {"quantization_config", "auto_map" if own_code(entries) else None}
    kept = {name: x for name, x in entries.items() if name not in dropped}
    if (model_type := entries.get("model_type")) in RENAMED:
        kept["model_type"] = RENAMED[model_type]
    return kept


def read_config(entries: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """The family and the settings that a config.json describes."""
    from transformers import AutoConfig

    require("model_type", entries.get("model_type"), *FAMILIES, *RENAMED)
    plain = plain_config(entries)
    family = FAMILIES[plain["model_type"]]
    if entries.get("architectures"):
        require("architectures", entries["architectures"], [family.architecture])
    fp8.block_size(entries)
    if (code := own_code(entries)) and code.rpartition("--")[2] != family.published_code:
        raise AdapterError(
            "auto_map names the model's own code, which is never run. If that code computes the "
            f"same as transformers' {family.architecture}, remove the entry."
        )
    try:
        # transformers supplies each family's defaults, and edits what it is given.
        settings = family.settings(AutoConfig.for_model(**decode_config(json.dumps(plain))))
    except AdapterError:
        raise
    except Exception as error:  # Its validators raise many types.
        raise AdapterError(f"transformers refuses it: {' '.join(str(error).split())}") from error
    for dest, entry in family.copied.items():
        value = settings[dest]
        if value is None or (type(value) in (int, float) and not _is_in_range(dest, value)):
            raise AdapterError(f"{entry} cannot be {value}. Correct it.")
    return family, settings


def _is_in_range(dest: str, value: float) -> bool:
    return 0 <= value < 1 if dest.endswith("dropout") else 0 < value < math.inf


def write_config(settings: Namespace, source: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """The config.json for `settings`, keeping what else the `source` config had.

    A family fits only if reading its config back gives the same settings, so none can be lost.
    """
    attempts, source = [], plain_config(source)
    candidates = list(DENSE)
    if getattr(settings, "is_hybrid_model", False):
        candidates = [mamba.MAMBA2]
    elif getattr(settings, "num_experts", None):
        is_latent = bool(settings.multi_latent_attention)
        candidates = [f for f in WITH_EXPERTS if f.fixed["multi_latent_attention"] == is_latent]
    for family in sorted(candidates, key=lambda f: f.model_type != source.get("model_type")):
        if family.model_type == source.get("model_type"):
            if not differences(settings, read_config(source)[1]):
                return family, dict(source)
            kept = {name: x for name, x in source.items() if name != "rope_parameters"}
        else:
            kept = {name: x for name, x in source.items() if name.endswith("_token_id")}
        entries = kept | family.config(settings)
        try:
            lost = differences(settings, read_config(entries)[1])
        except AdapterError as error:
            attempts.append(([str(error)], family))
            continue
        if not lost:
            return family, entries
        attempts.append(([spell(dest, getattr(settings, dest)) for dest in lost], family))
    lost, nearest = min(attempts, key=lambda attempt: len(attempt[0]))
    raise AdapterError(
        f"No supported architecture ({', '.join(FAMILIES)}) can express this model. The nearest, "
        f"{nearest.architecture}, cannot have: {'; '.join(lost)}."
    )
