"""Writing a Hugging Face model as a `torch_dist` checkpoint, one tensor at a time."""

import functools
import io
import shutil
import warnings
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from tqdm import tqdm

from mindspeed_adapter.checkpoints.folder import TRACKER
from mindspeed_adapter.checkpoints.ranks import root_cause
from mindspeed_adapter.data.disk import locked
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import carried, files, folders
from mindspeed_adapter.hf.notices import notices
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.hf.stored import chunk_of
from mindspeed_adapter.hf.tokenizer import COMPANIONS, GENERATION, VOCABULARIES
from mindspeed_adapter.messages import logger
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.models.weights import WeightMapping

EXTRAS = "huggingface"  # The source's config and tokenizer, for an export when it is gone.
STAMP = "converted_from.json"
STAMP_VERSION = 1
LINEARS = ("linear_", "eh_proj", "e_proj", "h_proj", "in_proj", "out_proj", "fc1_", "fc2_")
# What Megatron compares with a run's arguments, or takes from a checkpoint, beside the model.
RUN_ARGUMENTS = {
    "add_position_embedding": True,
    "ckpt_format": "torch_dist",
    "consumed_train_samples": 0,
    "hidden_dropout": 0.0,
    "pipeline_model_parallel_size": 1,
    "tensor_model_parallel_size": 1,
}


def import_model(name: str, folder: Path, mtp_num_layers: int = 0) -> None:
    source = Source(name)
    if folders.is_within(folder, source.folder):
        raise AdapterError(f"{folder} is within the source model. Name a folder outside it.")
    if not 0 <= mtp_num_layers <= (held := source.options["mtp_num_layers"] or 0):
        raise AdapterError(
            f"{name} has {held} multi-token prediction layer(s). Correct --mtp-num-layers."
        )
    source.download()
    settings = describe(source.options | {"mtp_num_layers": mtp_num_layers or None})
    weights = source.open(settings)
    for text in notices(source, settings):
        logger.warning(text)
    with locked(folder / folders.LOCK), folders.staged(folder, TRACKER) as staging:
        _write(source, settings, weights, staging)


def refresh_cache(source: Source, folder: Path, args: Namespace) -> str:
    """Convert the model of this run into `folder`, unless it is there. Says what was done."""
    run = describe(vars(args))
    options = {name: getattr(run, name) for name in source.options}
    settings = describe(options | {"vocab_size": source.options["vocab_size"]})
    weights = source.open(settings)
    stamp = {
        "version": STAMP_VERSION,
        "settings": repr(settings),
        # No copy or edit can keep a file's ctime, as one can its size and mtime.
        "source": {
            path.name: [path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_ctime_ns]
            for path in source.folder.iterdir()
            if path.is_file()
        },
    }
    with locked(folder / folders.LOCK):
        found = folders.content(folder)
        if not set(found) <= {TRACKER, EXTRAS, STAMP, "release"} or (found and STAMP not in found):
            return f"--mg-save-dir {folder} holds other files, so no converted copy is kept there."
        with suppress(AdapterError):
            if files.read_json(folder / STAMP) == stamp | {"files": _sizes(folder)}:
                return f"the converted copy in {folder} matches the source, and is reused."
        # The tracker leaves first and the stamp last, so an interruption leaves a stale cache.
        (folder / TRACKER).unlink(missing_ok=True)
        for name in {"release", EXTRAS}.intersection(found):
            shutil.rmtree(folder / name)
        (folder / STAMP).unlink(missing_ok=True)
        with folders.staged(folder, TRACKER) as staging:
            _write(source, settings, weights, staging)
            files.write_json(staging / STAMP, stamp | {"files": _sizes(staging)})
    return f"converted {source.name} into {folder}."


def _sizes(folder: Path) -> dict[str, int]:
    paths = [*folder.glob(TRACKER), *folder.glob("release/*")]
    return {path.name: path.stat().st_size for path in paths}


def _write(source: Source, settings: Namespace, weights: list[WeightMapping], folder: Path) -> None:
    arguments = {name: getattr(settings, name) for name in source.options} | RUN_ARGUMENTS
    arguments.update(source.family.imported_args(settings), hf_origin=source.origin())
    common = {"args": Namespace(**arguments), "checkpoint_version": 3.0, "iteration": 0}
    objects: dict[str, Any] = {ShardedObject("common_state", None, (1,), (0,)).unique_key: common}
    for weight in weights:
        module = weight.key.removesuffix(".weight")
        if module.rpartition(".")[2].startswith(LINEARS):  # Each asks for its FP8 record.
            count = weight.stack[2] if weight.stack else (1,)
            record = ShardedObject(f"{module}._extra_state", None, count, weight.index or (0,))
            objects[record.unique_key] = None
    for module in source.family.extra_states:
        objects[ShardedObject(f"{module}._extra_state", None, (1,), (0,)).unique_key] = None
    weights = [piece for weight in weights for piece in weight.pieces()]
    # With one file for all, torch would keep every tensor until the last is written.
    writer = dcp.FileSystemWriter(
        folder / "release", single_file_per_rank=False, sync_files=False, per_thread_copy_ahead=0
    )
    with warnings.catch_warnings(), tqdm(desc="import", total=len(weights), unit="tensor") as bar:
        warnings.filterwarnings("ignore", "torch.distributed is")
        planner = _Planner(source, weights, objects, bar)
        try:
            dcp.save({}, storage_writer=writer, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            raise root_cause(error.failures[0][0]) from None
    save_config(CheckpointingConfig("torch_dist", 1), str(folder / "release"))
    (folder / EXTRAS).mkdir()
    files.copy(source.folder, folder / EXTRAS, *VOCABULARIES, *COMPANIONS, GENERATION)
    files.copy_own_code(source.folder, folder / EXTRAS)
    carried.keep(source, folder / EXTRAS)
    files.write_json(folder / EXTRAS / "config.json", files.plain_config(source.config))
    (folder / TRACKER).write_text("release")


class _Planner(dcp.DefaultSavePlanner):
    """Plans from the table, and builds each tensor only when the writer asks for it."""

    def __init__(
        self, source: Source, weights: list[WeightMapping], objects: dict, bar: tqdm
    ) -> None:
        super().__init__(flatten_state_dict=False)
        self.source, self.objects, self.bar = source, objects, bar
        self.weights = {MetadataIndex(w.key, chunk_of(w).offsets): w for w in weights}
        self.dtypes: dict[str, torch.dtype] = {}
        for weight in weights:  # A stack has one dtype, which must hold all that is in it.
            dtypes = [source.dtype(name) for name in weight.stored]
            dtypes += [torch.float32] * weight.is_float32
            widest = self.dtypes.get(weight.key, dtypes[0])
            self.dtypes[weight.key] = functools.reduce(torch.promote_types, dtypes, widest)

    def create_local_plan(self) -> dcp.SavePlan:
        items = [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in self.objects]
        for index, weight in self.weights.items():
            whole = torch.Size((*(weight.stack[2] if weight.stack else ()), *weight.shape))
            data = TensorWriteData(
                chunk_of(weight), TensorProperties(self.dtypes[weight.key]), whole
            )
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        if write_item.tensor_data is None:
            torch.save([self.objects[write_item.index.fqn]], buffer := io.BytesIO())
            return buffer
        weight = self.weights[write_item.index]
        tensor = torch.empty(weight.shape, dtype=self.dtypes[weight.key])
        weight.fill(tensor, (0,) * tensor.dim(), self.source.read)
        self.bar.update()
        return tensor.view(write_item.tensor_data.chunk.sizes)
