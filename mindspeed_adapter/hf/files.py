"""A model's files: its JSON, and its tensors, which are read in bounded memory."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING

from mindspeed_adapter.errors import AdapterError

# Pages that were read from a mapped file count as this process's memory until it is closed.
MAPPED_BYTES = 16 << 20


class MappedFiles:
    """Opens files on demand, and closes them all whenever some megabytes have been read."""

    def __init__(self, open_file: Callable[[Path], Any]) -> None:
        self.open_file = open_file
        self.opened: dict[Path, Any] = {}
        self.touched = 0

    def __getitem__(self, path: Path) -> Any:
        if self.touched > MAPPED_BYTES:
            self.opened, self.touched = {}, 0
        if path not in self.opened:
            self.opened[path] = self.open_file(path)
        return self.opened[path]

    def touch(self, tensor: Tensor) -> Tensor:
        self.touched += tensor.nbytes
        return tensor


def read_json(path: Path) -> dict[str, Any]:
    try:
        entries = json.loads(path.read_bytes())  # Given bytes, it also takes a BOM.
    except (OSError, ValueError) as error:
        raise AdapterError(f"{path} cannot be read: {error}.") from error
    if not isinstance(entries, dict):
        raise AdapterError(f"{path} must hold a JSON object.")
    return entries


def write_json(path: Path, entries: dict[str, Any]) -> None:
    path.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")


def copy(source: Path, target: Path, *patterns: str) -> None:
    """The files in `source` that match, if there are any."""
    for path in {path for pattern in patterns for path in source.glob(pattern)}:
        new = target / path.relative_to(source)
        new.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, new)


def own_code(entries: dict[str, Any]) -> str | None:
    """The model class that a config.json asks transformers to import from the model's folder."""
    classes = entries.get("auto_map") or ()
    if "AutoModelForCausalLM" not in classes:
        return None
    return str(classes["AutoModelForCausalLM"] if isinstance(classes, dict) else classes)


def plain_config(entries: dict[str, Any]) -> dict[str, Any]:
    """The config.json of the same model, unquantized and on transformers' code, if that has it."""
    kept = {name: x for name, x in entries.items() if name != "quantization_config"}
    if str(name := entries.get("model_type")) not in CONFIG_MAPPING:
        from mindspeed_adapter.models.family import families  # It loads Megatron.

        for key, family in families().items():
            # Some configs leave the type to their own code.
            is_own = family.remote_class and own_code(entries) == family.remote_class
            if name in family.renamed or (is_own and "model_type" not in entries):
                kept["model_type"] = key
    if own_code(entries) and str(kept.get("model_type")) in CONFIG_MAPPING:
        del kept["auto_map"]
    return kept


def copy_own_code(source: Path, target: Path) -> None:
    """Without it, nothing would load a model that transformers lacks."""
    if (path := source / "config.json").is_file() and own_code(plain_config(read_json(path))):
        copy(source, target, "configuration_*.py", "modeling_*.py")
