"""From config.json to a family and its options, and back."""

import json
import math
from argparse import Namespace
from typing import Any

from mindspeed_adapter.data.model_config import decode_config
from mindspeed_adapter.errors import AdapterError, require_version
from mindspeed_adapter.hf import quantized
from mindspeed_adapter.hf.files import own_code, plain_config
from mindspeed_adapter.models.config import OPTIONS, differences, spell
from mindspeed_adapter.models.converters import require
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.models.family import Family, families

ORIGIN_VERSION = 1
# A family's converters can read only a model that agrees with it on these.
STRUCTURE = ("num_experts", "multi_latent_attention", "is_hybrid_model", "kv_compress")


def read_origin(arguments: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint's arguments remember of the model that its run started from, if any."""
    origin = arguments.get("hf_origin") or {}
    require_version(origin, ORIGIN_VERSION)
    return origin


def read_config(entries: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """The family and the options that a config.json describes."""
    from transformers import AutoConfig

    plain = plain_config(entries)
    require("model_type", plain.get("model_type"), *families())
    family = families()[plain["model_type"]]
    if entries.get("architectures"):
        require("architectures", entries["architectures"], [family.architecture])
    quantized.block_size(entries)
    if (code := own_code(entries)) and code.rpartition("--")[2] != family.remote_class:
        raise AdapterError(
            "auto_map names the model's own code, which is never run. If that code computes the "
            f"same as transformers' {family.architecture}, remove the entry."
        )
    if family.assumed is not None:  # Llama's class reads the entries of RoPE, and keeps the rest.
        plain = {**family.assumed, **plain, "model_type": "llama"}
    try:
        # transformers supplies each family's defaults, and edits what it is given.
        options = family.from_hf(AutoConfig.for_model(**decode_config(json.dumps(plain))))
    except AdapterError:
        raise
    except Exception as error:  # Its validators raise many types.
        raise AdapterError(f"transformers refuses it: {' '.join(str(error).split())}") from error
    for name, entry in family.config_mapping.items():
        value = options[name]
        if value is None or (type(value) in (int, float) and not _is_in_range(name, value)):
            raise AdapterError(f"{entry} cannot be {value}. Correct it.")
    return family, options | {"spec": describe(options).spec}


def _is_in_range(name: str, value: float) -> bool:
    return 0 <= value < 1 if name.endswith("dropout") else 0 < value < math.inf


def _text_config(source: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Text does not read mRoPE's entries, and images do."""
    kept = dict(source)
    rope = kept.pop("rope_parameters", None) or kept.get("rope_scaling") or {}
    of_images = {name: x for name, x in rope.items() if name.startswith("mrope_")}
    scaling = own["rope_scaling"] or {"rope_type": "default"}
    return kept | own | {"rope_scaling": scaling | of_images}


def write_config(args: Namespace, source: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """The config.json for a model, keeping what else the `source` config had.

    A family fits only if reading its config back gives the same options, so none can be lost. A
    spec is vouched for by its tensors.
    """
    source, attempts = plain_config(source), []

    def distance(family: Family) -> tuple[bool, bool]:
        is_own = describe({"spec": [family.spec, "layer_spec"]}).spec == args.spec
        return family.model_type != source.get("model_type"), not is_own

    for family in sorted(families().values(), key=distance):
        has = {**family.fixed, **family.config_mapping}
        if family.may_be_dense:
            has["num_experts"] = args.num_experts
        if lost := [name for name in STRUCTURE if bool(has.get(name)) != bool(vars(args)[name])]:
            attempts.append((True, [spell(name, vars(args)[name]) for name in lost], family))
            continue
        model = Namespace(**vars(args))
        family.before_export(model)
        kept = {name: x for name, x in source.items() if name.endswith("_token_id")}
        if family.model_type == source.get("model_type"):
            if not set(differences(model, read_config(source)[1])) - {"spec"}:
                return family, dict(source)
            kept = {name: x for name, x in source.items() if name != "rope_parameters"}
        entries = kept | family.to_hf(model)
        if "text_config" in entries:
            if family.model_type != source.get("model_type"):
                continue  # Its other parts can only come from a source.
            entries["text_config"] = _text_config(source["text_config"], entries["text_config"])
        try:
            names = differences(model, read_config(entries)[1])
            lost = [
                spell(x, vars(args)[x]) for x in names if x != "spec" and OPTIONS[x].kind != "run"
            ]
        except AdapterError as error:
            lost = [str(error)]
        if not lost:
            return family, entries
        attempts.append((False, lost, family))
    _, lost, nearest = min(attempts, key=lambda attempt: (attempt[0], len(attempt[1])))
    raise AdapterError(
        f"No supported architecture ({', '.join(families())}) can express this model. The nearest, "
        f"{nearest.architecture}, cannot have: {'; '.join(lost)}."
    )
