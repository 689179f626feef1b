"""Where each tensor of a model lies among the rank files of a `torch` checkpoint."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mindspeed_adapter.checkpoints.legacy.experts import ungrouped
from mindspeed_adapter.checkpoints.legacy.latent import unfused
from mindspeed_adapter.checkpoints.legacy.slots import LAYER, layer_numbers
from mindspeed_adapter.checkpoints.names import (
    CHUNK,
    RANK_FILE,
    is_adapter,
    is_extra_state,
    local_name,
)
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.files import MappedFiles

EXPERT = re.compile(r"(?<=\.local_experts\.)\d+")
# The tensors of such a module may be fused or grouped, so they are read together.
MODULE = re.compile(r".*\.(self_attention|experts)(?=\.)")


class Place(NamedTuple):
    paths: list[Path]  # One for each tensor-parallel piece.
    chunk: str
    keys: list[str]  # What the files call the tensors that it is among.
    name: str  # With the numbers that its layer and its expert have on their own rank.


class Places:
    def __init__(self, folder: Path, files: MappedFiles, args: Namespace) -> None:
        self.folder, self.files, self.args = folder, files, args
        ranks = [[int(n) for n in re.findall(r"\d+", p.name)] for p in folder.glob("mp_rank_*")]
        get = vars(args).get
        self.tp = get("tensor_model_parallel_size") or max(rank[0] for rank in ranks) + 1
        self.ep = get("expert_model_parallel_size") or 1
        self.etp = (get("num_experts") and get("expert_tensor_parallel_size")) or self.tp
        self.pp = get("pipeline_model_parallel_size") or len(ranks) // (self.tp * self.ep)
        self.local_experts = (get("num_experts") or 0) // self.ep
        if self.etp > self.tp:
            raise AdapterError(
                f"With --expert-tensor-parallel-size {self.etp} above --tensor-model-parallel-size "
                f"{self.tp}, ranks write over each other's `torch` files. Save as torch_dist."
            )
        self.by_name: dict[str, Place] = {}
        chunks = sorted(
            (int(chunk[5:] or 0), stage, chunk)
            for stage in range(self.pp)
            for chunk in files[self._path(stage, 0)]
            if CHUNK.fullmatch(chunk)
        )
        # Under DualPipeV the second chunks come back along the stages, to end on the first.
        ends = ("decoder.final_layernorm", "output_layer")
        second = files[self._path(0, 0)].get("model1", ())
        is_v = get("schedules_method") or any(key.startswith(ends) for key in second)
        chunks[self.pp :] = chunks[self.pp :][:: -1 if is_v else 1]
        before = 0
        for _, stage, chunk in chunks:  # Layers go round the stages once for each virtual chunk.
            places = list(self._places(stage, chunk))
            numbers = layer_numbers(name for name, _ in places)
            if all(is_adapter(name) for name, _ in places):  # A gap is a layer with no adapter.
                numbers = list(range(max(numbers, default=-1) + 1))
            for name, place in places:
                if layer := LAYER.match(name):
                    number = before + numbers.index(int(layer[1]))
                    name = f"decoder.layers.{number}.{name[layer.end() :]}"
                self.by_name.setdefault(name, place)
            before += len(numbers)
        last = self.by_name.get("decoder.final_layernorm.weight")
        if last and last.paths[0] != self._path(0 if is_v else self.pp - 1, 0):
            raise AdapterError(
                f"The model in {folder} does not end on the last pipeline stage, or as under "
                "--schedules-method dualpipev, so the order of its layers is unknown."
            )

    def pieces(self, name: str) -> list:
        """The tensor-parallel pieces of a tensor, with None for any that its file lacks."""
        if (place := self.by_name.get(local_name(name))) is None:
            return []
        return [
            self._module(path, place.chunk, place.keys, rank).get(place.name)
            for rank, path in enumerate(place.paths)
        ]

    def _path(self, stage: int, rank: int) -> Path:
        """The file of the stage's `rank`-th process. Dense layers and experts number it apart."""
        name = f"mp_rank_{rank % self.tp:02d}" + (f"_{stage:03d}" if self.pp > 1 else "")
        name += f"_{rank // self.etp % self.ep:03d}" if self.ep > 1 else ""
        return self.folder / name / RANK_FILE

    def _places(self, stage: int, chunk: str) -> Iterator[tuple[str, Place]]:
        dense = [self._path(stage, rank) for rank in range(self.tp)]
        groups = [
            [self._path(stage, group * self.etp + rank) for rank in range(self.etp)]
            for group in range(self.ep)
        ]
        modules = defaultdict(list)
        for key, value in self.files[dense[0]][chunk].items():
            if value is not None and not is_extra_state(key):
                modules[module[0] if (module := MODULE.match(key)) else key].append(key)
        for keys in modules.values():
            for name in self._module(dense[0], chunk, keys, 0):
                if not (expert := EXPERT.search(name)):
                    yield name, Place(dense, chunk, keys, name)
                    continue
                for group, paths in enumerate(groups):
                    number = group * self.local_experts + int(expert[0])
                    yield EXPERT.sub(str(number), name), Place(paths, chunk, keys, name)

    def _module(self, path: Path, chunk: str, keys: list[str], rank: int) -> dict[str, Any]:
        """Some tensors of a file, under the names and in the layout of our layers."""
        # They are kept with the open file, so that each of a layer's experts finds them made.
        made = (file := self.files[path]).setdefault("last_module", {})
        if (key := (chunk, keys[0], rank)) not in made:
            made.clear()
            made[key] = self._converted(file.get(chunk, {}), keys, rank)
        return made[key]

    def _converted(self, state: dict, keys: list[str], rank: int) -> dict[str, Any]:
        s = self.args
        tensors = {local_name(key): state[key] for key in keys if key in state}
        module = MODULE.match(local_name(keys[0]))
        if not (module and module[1] == "experts" and self.local_experts):
            return unfused(tensors, s, rank, self.tp)
        width, hidden = s.moe_ffn_hidden_size // self.etp, s.hidden_size
        shapes = {"linear_fc1": (2 * width, hidden), "linear_fc2": (hidden, width)}
        like = {linear: torch.empty(shape, device="meta") for linear, shape in shapes.items()}
        own = {
            f"{module[0]}.local_experts.{expert}.{linear}.weight": like[linear]
            for expert in range(self.local_experts)
            for linear in like
        }
        return ungrouped(tensors, own, s)
