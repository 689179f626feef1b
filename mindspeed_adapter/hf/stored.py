"""Whole tensors out of a Megatron checkpoint of any layout, in one process."""

import math
from argparse import Namespace
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mindspeed_adapter.checkpoints.folder import TRACKER, iteration_folder, read_tracker
from mindspeed_adapter.checkpoints.integrity import verify_archive, verify_shards
from mindspeed_adapter.checkpoints.locate import read_index, require_whole_shards
from mindspeed_adapter.checkpoints.names import RANK_FILE, is_optimizer, local_name
from mindspeed_adapter.checkpoints.pickles import load_rank_file, require_whole
from mindspeed_adapter.checkpoints.saved_model import read_common_state
from mindspeed_adapter.checkpoints.weights import weights_in
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.files import MappedFiles
from mindspeed_adapter.hf.places import Places
from mindspeed_adapter.messages import nearest_path
from mindspeed_adapter.models.weights import OUTPUT, Shape, WeightMapping


def open_checkpoint(folder: Path) -> "Sharded | PerRank":
    """`folder` is what `--load` takes, or one step's folder inside that."""
    if not folder.exists():
        raise AdapterError(f"The folder {folder} does not exist.{nearest_path(str(folder))}")
    if (iteration := read_tracker(folder)) is not None:
        folder = iteration_folder(folder, iteration)
    if (folder / "metadata.json").is_file():
        return Sharded(folder)
    if any(folder.glob("mp_rank_*")):
        return PerRank(folder)
    raise AdapterError(
        f"{folder} is no whole `torch` or `torch_dist` checkpoint. Name the folder that was "
        f"given to --save, which holds {TRACKER}, or an iter_* folder in it."
    )


def chunk_of(weight: WeightMapping) -> ChunkStorageMetadata:
    """Where it lies in the tensor that `torch_dist` stacks under its key."""
    offsets = torch.Size(weight.index + (0,) * len(weight.shape))
    return ChunkStorageMetadata(offsets, torch.Size((1,) * len(weight.index) + weight.shape))


class Sharded:
    """The `torch_dist` format."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.reader = folder, dcp.FileSystemReader(folder)
        require_whole_shards(folder)
        metadata = read_index(folder)
        verify_shards(folder, metadata, lambda key: not is_optimizer(key))
        self.chunks: dict[str, dict[Shape, list]] = {}
        self.reader.set_up_storage_reader(metadata, True)
        self.arguments = _arguments(read_common_state(folder))
        self.tensors = weights_in(metadata.state_dict_metadata)

    def extra(self, weights: list[WeightMapping]) -> set[str]:
        return set(self.tensors) - {piece.key for weight in weights for piece in weight.pieces()}

    def shape(self, weight: WeightMapping) -> Shape | None:
        if weight.sections:
            wrong = (x for piece in weight.pieces() if (x := self.shape(piece)) != piece.shape)
            return next(wrong, weight.shape)
        if weight.key not in self.tensors:
            return None
        size, stacked = tuple(self.tensors[weight.key].size), len(weight.index)
        return size if weight.stack and size[:stacked] != weight.stack[2] else size[stacked:]

    def read(self, weight: WeightMapping) -> Tensor:
        if weight.sections:
            return torch.cat([self.read(piece) for piece in weight.pieces()])
        entry = replace(self.tensors[weight.key], chunks=self._chunks_of(weight))
        bounds = chunk_of(weight)
        items = create_read_items_for_chunk_list(weight.key, entry, [bounds])
        if sum(math.prod(item.lengths) for item in items) != bounds.sizes.numel():
            raise AdapterError(f"{self.folder} holds only a part of {weight.name}.")
        whole = torch.empty(bounds.sizes, dtype=entry.properties.dtype)

        def target(item: dcp.ReadItem) -> Tensor:
            places = zip(item.dest_offsets, item.lengths, strict=True)
            return whole[tuple(slice(at, at + length) for at, length in places)]

        planner: Any = SimpleNamespace(resolve_tensor=target, commit_tensor=lambda *_: None)
        try:
            self.reader.read_data(dcp.LoadPlan(items), planner)
        except Exception as error:
            raise AdapterError(f"{weight.name} in {self.folder} is damaged: {error}") from error
        return whole.view(weight.shape)

    def _chunks_of(self, weight: WeightMapping) -> list[ChunkStorageMetadata]:
        """A key stacks every layer's experts, so its chunks are sorted by place once."""
        if weight.key not in self.chunks:
            places = self.chunks[weight.key] = defaultdict(list)
            for chunk in self.tensors[weight.key].chunks:
                spans = zip(chunk.offsets[: len(weight.index)], chunk.sizes, strict=False)
                for place in product(*(range(at, at + size) for at, size in spans)):
                    places[place].append(chunk)
        return self.chunks[weight.key][weight.index]


class PerRank:
    """The `torch` format: a file for each tensor- and expert-parallel rank of each stage."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, MappedFiles(load_rank_file)
        for path in sorted(folder.glob(f"mp_rank_*/{RANK_FILE}")):
            require_whole(path)
            verify_archive(path)
        self.arguments = _arguments(self.files[min(folder.glob("mp_rank_*")) / RANK_FILE])

    def find_tensors(self, args: Namespace) -> None:
        """Only the model's sizes tell where fused and grouped tensors divide."""
        self.places = Places(self.folder, self.files, args)

    def extra(self, weights: list[WeightMapping]) -> set[str]:
        # The last stage keeps a copy of a tied embedding.
        copies = {OUTPUT for weight in weights if weight.tied_to}
        return set(self.places.by_name) - {local_name(weight.name) for weight in weights} - copies

    def shape(self, weight: WeightMapping) -> Shape | None:
        pieces = self.places.pieces(weight.name)
        if not pieces or any(piece is None for piece in pieces):
            return None
        if len({piece.shape for piece in pieces}) > 1:
            raise AdapterError(f"The checkpoint's ranks disagree about the shape of {weight.name}.")
        sizes = enumerate(pieces[0].shape)
        return tuple(n * len(pieces) if axis == weight.partition_dim else n for axis, n in sizes)

    def read(self, weight: WeightMapping) -> Tensor:
        pieces = self.places.pieces(weight.name)
        if weight.partition_dim is None:
            return self.files.touch(pieces[0]).clone()
        if weight.partition_sizes:
            counts = [rows // len(pieces) for rows in weight.partition_sizes]
            blocks = zip(*(piece.split(counts) for piece in pieces), strict=True)
            pieces = [piece for block in blocks for piece in block]
        return self.files.touch(torch.cat(pieces, weight.partition_dim))


def _arguments(state: dict[str, Any]) -> dict[str, Any]:
    if state.get("checkpoint_version", 3.0) < 2:
        raise AdapterError("Checkpoints before version 2 order their attention heads otherwise.")
    return dict(getattr(state.get("args"), "__dict__", {}))
