"""A Hugging Face model: its folder, its config and its tensors."""

import re
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from mindspeed_adapter.checkpoints.pickles import unpickle
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.hf import quantized, stacked
from mindspeed_adapter.hf.config import ORIGIN_VERSION, read_config
from mindspeed_adapter.hf.files import MappedFiles, read_json
from mindspeed_adapter.messages import nearest_path
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.models.weights import Shape, WeightMapping

# In transformers' order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "merges.txt"]
DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "I32": "int32", "I64": "int64"}
FLOATS = ("float32", "float16", "bfloat16")
TABLES = (".tid2eid",)  # Of whole numbers.
SHOWN = 8


def locate(name: str, patterns: list[str] = SMALL_FILES, revision: str | None = None) -> Path:
    """The folder `name`, or the Hub's cache of that repository with the files that match."""
    if Path(name).is_dir():
        return Path(name).absolute()
    if Path(name).exists():
        raise AdapterError(f"{name} is a file. Name the model's folder, which holds config.json.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise AdapterError(f"The model folder {name} does not exist.{nearest_path(name)}")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=revision))
    except Exception as error:  # The Hub's, the HTTP client's or the disk's.
        cause = " ".join(str(error).split())
        raise AdapterError(
            f"The model folder {name} does not exist.{nearest_path(name)} The Hub does not give "
            f"such a model either: {cause}"
        ) from error


def report(problems: list[str]) -> None:
    """Raise the first few problems. A wrong model would give one for each of its tensors."""
    rest = [f"And {len(problems) - SHOWN} more."] if len(problems) > SHOWN else []
    raise_problems(problems[:SHOWN] + rest)


class Source:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, locate(name)
        path = self.folder / "config.json"
        if not path.is_file():
            raise AdapterError(f"{name} has no config.json, so it is no Hugging Face model.")
        self.config = read_json(path)
        try:
            self.family, self.options = read_config(self.config)
        except AdapterError as error:
            raise AdapterError(f"{path}: {error}") from error
        self.config_dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        self.block = quantized.block_size(self.config)
        self.quantized: dict[str, quantized.Quantized] = {}
        self.prediction_layers = 0
        self.copies: set[str] = set()
        self.files = MappedFiles(_open)
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, str] = {}
        self.twins: dict[str, str] = {}

    def weight_files(self) -> list[Path]:
        """The files that should hold the tensors. An index may list some that are absent."""
        first = next((self.folder / n for n in WEIGHT_FILES if (self.folder / n).exists()), None)
        if first is None or first.suffix != ".json":
            return [first] if first else []
        listed = read_json(first).get("weight_map")
        if not isinstance(listed, dict):
            raise AdapterError(f"{first} has no weight_map. Download it again.")
        return [self.folder / name for name in sorted(set(map(str, listed.values())))]

    def has_weights(self) -> bool:
        paths = self.weight_files()
        return bool(paths) and all(path.exists() for path in paths)

    def download(self) -> None:
        """Fetch a Hub model's weights, from the commit that its config came from."""
        if not Path(self.name).is_dir():
            locate(self.name, ["model*.safetensors"], self.folder.name)
            if not self.has_weights():
                locate(self.name, ["pytorch_model*.bin"], self.folder.name)

    def open(self, args: Namespace) -> list[WeightMapping]:
        """Check the tensors against the table, and return the weights of a model of `args`.

        That model may have fewer layers, and a larger vocabulary. Only headers are read.
        """
        self.index()
        own = Namespace(**{**vars(args), "vocab_size": self.options["vocab_size"]})
        own.hf_num_layers = self.options["num_layers"]
        modules = stacked.find(self.shapes)
        weights = stacked.as_stored(self.family.weights(own), modules)
        whole = stacked.as_stored(self.family.weights(describe(self.options)), modules)
        known = {name for w in (*whole, *weights) for name in (*w.stored, *w.copies, w.tied_to)}
        self.copies = {name for weight in whole for name in weight.copies}
        firsts = (weight.stored.keys() for weight in whole if weight.name.endswith(".enorm.weight"))
        self.prediction_layers = sum(names <= self.shapes.keys() for names in firsts)
        problems = []
        for weight in weights:
            for name, shape in weight.stored.items():
                present = [each for each in (name, weight.tied_to) if each in self.shapes]
                if not present:
                    problems.append(f"The tensor {name} is missing from {self.name}.")
                elif weight.tied_to in present:
                    self.twins[name] = weight.tied_to
                problems += [text for each in present for text in self._check(each, shape)]
        problems += [
            f"{self.paths[name]} has the tensor {name}, and the model of config.json has none."
            for name in self.shapes
            if name not in known and not name.endswith(self.family.ignored)
            if not name.startswith(self.family.carried + self.family.dropped)
        ]
        report(list(dict.fromkeys(problems)))
        return weights

    def dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self.dtypes.get(name) or self.dtypes[self.twins[name]])

    def read(self, name: str, bounds: tuple[slice, ...]) -> Tensor:
        """A shard of a Hugging Face tensor. It may be a view of the file."""
        names = [each for each in (name, self.twins.get(name)) if each in self.shapes]
        first, *others = (self._read(each, bounds) for each in names)
        if others and not torch.equal(first, others[0]):
            raise AdapterError(
                f"{self.name} has tie_word_embeddings, but {names[1]} differs from {name}. Set "
                "it to false in config.json, or pass --untie-embeddings-and-output-weights."
            )
        return first

    def carried(self) -> list[str]:
        """The tensors of the model's other parts, which are not trained."""
        return [name for name in self.shapes if name.startswith(self.family.carried)]

    def origin(self) -> dict[str, Any]:
        """What checkpoints remember of the source, so that an export can resemble it."""
        dtypes = self.dtypes
        usual = Counter(dtypes.values()).most_common(1)
        dtype = usual[0][0] if usual else self.config_dtype
        return {
            "version": ORIGIN_VERSION,
            "name": str(self.folder) if Path(self.name).is_dir() else self.name,
            "config": self.config,
            "dtype": dtype if dtype in FLOATS else None,
            "other_dtypes": {name: each for name, each in dtypes.items() if each != dtype},
            "twins": sorted(twin for name, twin in self.twins.items() if name in self.paths),
            "stacked": stacked.find(self.shapes),
            "has_copies": not dtypes or not self.copies.isdisjoint(dtypes),
        }

    def _check(self, name: str, shape: Shape) -> list[str]:
        if self.dtypes[name] not in FLOATS and not name.endswith(TABLES):
            return [f"The tensor {name} is {self.dtypes[name]}. Use the unquantized model."]
        if self.shapes[name] != shape:
            return [
                f"The tensor {name} has the shape {list(self.shapes[name])}, and config.json "
                f"gives {list(shape)}."
            ]
        return []

    def _read(self, name: Any, bounds: tuple[slice, ...]) -> Tensor:
        if name in self.quantized:
            return self.quantized[name].read(self._read_stored, bounds)
        return self._read_stored(name, bounds)

    def _read_stored(self, name: str, bounds: tuple[slice, ...]) -> Tensor:
        file = self.files[self.paths[name]]
        values = file[name] if isinstance(file, dict) else file.get_slice(name)
        return self.files.touch(values[bounds])

    def index(self) -> None:
        paths = self.weight_files()
        if not paths:
            raise AdapterError(f"{self.name} has no weights: none of {', '.join(WEIGHT_FILES)}.")
        for path in paths:
            file = _open(path)
            for name in file.keys():  # noqa: SIM118 (a safetensors file cannot be iterated)
                if self.paths.setdefault(name, path) != path:
                    raise AdapterError(f"The tensor {name} is in {self.paths[name]} and {path}.")
                if isinstance(file, dict):
                    shape, dtype = file[name].shape, str(file[name].dtype).removeprefix("torch.")
                else:
                    header = file.get_slice(name)
                    shape, dtype = header.get_shape(), header.get_dtype()
                self.shapes[name], self.dtypes[name] = tuple(shape), DTYPES.get(dtype, dtype)
        if self.block:
            self._hide_quantization(self.block)

    def _hide_quantization(self, block: Shape) -> None:
        """List each quantized weight as the tensor that it stands for."""
        self.quantized = dict(quantized.find(self.shapes, self.dtypes, block))
        problems = []
        for name, each in self.quantized.items():
            if (found := self.shapes.get(each.scales)) != each.scales_shape:
                has = f"has the shape {list(found)}" if found else "is missing"
                problems.append(
                    f"The tensor {each.values} is quantized, and its {each.scales} {has}. It must "
                    f"be a matrix, whose factors have the shape {list(each.scales_shape)}."
                )
            for stored in (each.values, each.scales):
                self.shapes.pop(stored, None)
                self.dtypes.pop(stored, None)
            self.shapes[name], self.dtypes[name] = each.shape, self.config_dtype or "bfloat16"
        report(problems)


def _open(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safe_open(path, "pt")
        tensors = unpickle(path)
    except Exception as error:  # A damaged pickle can raise anything.
        cause = str(error).partition("\n")[0]
        raise AdapterError(
            f"{path} cannot be read: {cause}. If it is cut short, or is a Git LFS pointer, "
            "download it again."
        ) from error
    named = tensors.items() if isinstance(tensors, dict) else [("its content", None)]
    if others := [name for name, value in named if not torch.is_tensor(value)]:
        raise AdapterError(
            f"{path} holds more than tensors: {others[0]} cannot be read as one. Use the model's "
            "safetensors files."
        )
    return tensors
