"""Writing a Megatron checkpoint as a Hugging Face model, one shard at a time."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from mindspeed_adapter.checkpoints.folder import TRACKER
from mindspeed_adapter.data.disk import locked
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import carried, files, folders, peft, stacked, tokenizer
from mindspeed_adapter.hf.adapters import Merged
from mindspeed_adapter.hf.config import read_config, read_origin, write_config
from mindspeed_adapter.hf.importing import EXTRAS
from mindspeed_adapter.hf.prompting import follow_training
from mindspeed_adapter.hf.source import Source, report
from mindspeed_adapter.hf.stored import PerRank, Sharded, open_checkpoint
from mindspeed_adapter.messages import logger
from mindspeed_adapter.models.config import differences, spell
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.models.weights import EMBEDDING, Joining, WeightMapping


def export_model(
    checkpoint: Path,
    folder: Path,
    like: str | None,
    dtype: str | None,
    shard_bytes: float,
    as_adapter: bool = False,
    base: Path | None = None,
) -> None:
    """`like` names the model that the checkpoint came from, if it does not say so itself.

    `base` is a checkpoint with the frozen weights of a LoRA run.
    """
    stored: Any = open_checkpoint(checkpoint)
    arguments, origin = stored.arguments, read_origin(stored.arguments)
    extras = (checkpoint if (checkpoint / TRACKER).exists() else checkpoint.parent) / EXTRAS
    is_imported = extras.is_dir() and extras.with_name(TRACKER).exists()
    homes = [str(extras)] * is_imported + ([origin["name"]] if origin else [])
    if like:
        source = Source(like)
        homes = [str(source.folder)]
        origin = origin if origin.get("config") == source.config else source.origin()
    config = origin.get("config", {})
    hf_options = read_config(config)[1] if config else {}
    args = describe(arguments, hf_options)
    if args.unrecorded:
        raise AdapterError(
            f"The checkpoint does not record {', '.join(args.unrecorded)}. Name the model that "
            "it came from with --hf-model."
        )
    if isinstance(stored, PerRank):
        stored.find_tensors(args)
    tokens = tokenizer.find(arguments, homes, prefer_home=bool(like))
    if arguments.get("lora_target_modules"):
        stored = Merged(stored, args, like or origin.get("name"))
        if as_adapter:
            # No table of the vocabulary is adapted, so this needs no frozen weight.
            args.vocab_size = hf_options.get("vocab_size") or args.padded_vocab_size
            weights = _table(args, hf_options, config)[0]
            report(list(_leftovers(stored, weights)))
            with locked(folder / folders.LOCK), folders.staged(folder, peft.CONFIG) as staging:
                peft.write_adapter(stored, weights, staging, dtype)
                tokenizer.write(tokens, staging)
                follow_training(staging, arguments, dict(config))
            return
        stored.base_checkpoint = str(base) if base else stored.base_checkpoint
        stored.find_base(is_named=bool(like))
    elif as_adapter:
        raise AdapterError(f"{checkpoint} is not from a LoRA run. Remove --adapter.")
    args.vocab_size = _vocabulary(stored, hf_options, tokens)
    weights, config = _table(args, hf_options, tokens.special_ids | config)
    weights = stacked.as_stored(weights, origin.get("stacked", ()))
    home, others = carried.find(homes, config) if "vision_config" in config else (None, {})
    report([*_misfits(stored, weights), *_leftovers(stored, weights)])

    if isinstance(stored, Merged):
        stored.check_base(weights)
    if dtype := dtype or _dtype_that_holds(stored, weights, origin):
        origin = origin | {"dtype": dtype, "other_dtypes": {}}
    with locked(folder / folders.LOCK), folders.staged(folder, "config.json") as staging:
        tensors = chain(_tensors(stored, weights, origin), others.items())
        written = _write_shards(tensors, staging, shard_bytes)
        if tokens.home:
            files.copy_own_code(tokens.home, staging)
        if home:
            files.copy(home, staging, carried.PROCESSORS)
        for entry in [name for name in ("dtype", "torch_dtype") if name in config] or ["dtype"]:
            config[entry] = origin.get("dtype") or written
            if entry in config.get("text_config", ()):
                config["text_config"] = config["text_config"] | {entry: config[entry]}
        tokenizer.write(tokens, staging)
        follow_training(staging, arguments, config)
        files.write_json(staging / "config.json", config)


def _table(args: Namespace, hf_options: dict, source: dict) -> tuple[list[WeightMapping], dict]:
    """The model's weights and its config.json."""
    if length := hf_options.get("max_position_embeddings"):  # Short samples shorten no model.
        args.max_position_embeddings = max(length, args.max_position_embeddings or 0)
    family, config = write_config(args, source)
    config = family.engine_entries(args) | config
    for dest in differences(args, hf_options):
        ours, theirs = spell(dest, getattr(args, dest)), spell(dest, hf_options[dest])
        logger.warning(f"The checkpoint has {ours}, where the source model had {theirs}.")
    return list(family.weights(args)), config


def _leftovers(stored: Any, weights: list[WeightMapping]) -> Iterator[str]:
    """What is wrong with the tensors that the checkpoint has beyond `weights`."""
    for name in sorted(stored.extra(weights)):
        yield f"The checkpoint's tensor {name} has no place in a Hugging Face model."
    if isinstance(stored, Merged):
        factors = [factor for pair in stored.adapted(weights).values() for factor in pair]
        yield from _misfits(stored.stored, factors)


def _vocabulary(stored: Sharded | PerRank, hf_options: dict, tokens: tokenizer.Found) -> int:
    """Every row that stands for a token. Where nothing says how many do, every row."""
    shape = stored.shape(WeightMapping(EMBEDDING, {}, partition_dim=0))
    if not shape:
        raise AdapterError(f"The checkpoint has no {EMBEDDING}.")
    if rows := stored.arguments.get("unpadded_vocab_size"):  # Those that the softmax had.
        return min(rows, shape[0])
    if not (hf_options or tokens.size):
        logger.warning(
            f"Nothing says which of the {shape[0]} rows of the vocabulary are padding, so all are "
            "kept. --hf-model trims them to a model's."
        )
        return shape[0]
    known = [hf_options.get("vocab_size"), stored.arguments.get("vocab_size"), tokens.size]
    return min(max(filter(None, known)), shape[0])


def _misfits(stored: Sharded | PerRank, weights: list[WeightMapping]) -> Iterator[str]:
    for weight in weights:
        if (shape := stored.shape(weight)) is None:
            yield f"The tensor {weight.name} is missing from the checkpoint."
        elif not weight.fits(shape):
            yield (
                f"The tensor {weight.name} has the shape {list(shape)}, and the checkpoint's "
                f"arguments give {list(weight.shape)}."
            )


def _dtype_that_holds(stored: Any, weights: list[WeightMapping], origin: dict) -> str | None:
    """The checkpoint's, if the source model's dtypes would round an update away."""
    own = stored.arguments.get("params_dtype")
    if isinstance(stored, Merged):
        weights = [weight for weight in weights if stored.adapted([weight])]
    elif str(own).removeprefix("torch.") == origin.get("dtype") or not origin.get("dtype"):
        return None
    for weight in (weight for weight in weights if not weight.is_float32):
        for name, part in weight.split(stored.read(weight)).items():
            name = weight.views[name].name if name in weight.views else name
            source = origin.get("other_dtypes", {}).get(name, origin.get("dtype"))
            narrow = getattr(torch, source) if source else own
            if not torch.equal(part.to(narrow).to(part.dtype), part):
                logger.warning(
                    f"writing {part.dtype}: {narrow} would round {name}. --dtype chooses."
                )
                return str(part.dtype).removeprefix("torch.")
    return None if origin.get("dtype") else str(own).removeprefix("torch.")


def _tensors(
    stored: Sharded | PerRank, weights: list[WeightMapping], origin: dict[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    joining = Joining()
    for weight in tqdm(weights, desc="export", unit="tensor"):
        parts = joining.add(weight, stored.read(weight))
        if weight.tied_to and weight.tied_to in origin.get("twins", ()):
            parts[weight.tied_to] = next(iter(parts.values())).clone()
        for name in weight.copies if origin.get("has_copies", True) else ():
            parts[name] = next(iter(parts.values())).clone()
        for name, part in parts.items():
            dtype = origin.get("other_dtypes", {}).get(name, origin.get("dtype"))
            dtype = "float32" if weight.is_float32 else dtype
            cast = part.to(getattr(torch, dtype)) if dtype and part.is_floating_point() else part
            if cast.dtype == torch.float16 != part.dtype and cast.isinf().any():
                raise AdapterError(f"{name} is too large for float16. Pass --dtype bfloat16.")
            yield name, cast.contiguous()


def _write_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path, limit: float) -> str:
    """Write the safetensors files and their index. Returns the first tensor's dtype."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size, total, dtype = 0, 0, ""

    def flush() -> None:
        save_file(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            flush()
            size = 0
        held[name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
        dtype = dtype or str(tensor.dtype).removeprefix("torch.")
    flush()

    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        suffix = f"-{number + 1:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
        path = (folder / str(number)).rename(folder / f"model{suffix}.safetensors")
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner.
        places |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        files.write_json(folder / "model.safetensors.index.json", index)
    return dtype
