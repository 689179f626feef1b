"""A checkpoint's weights must be the model's: none missing, none left over, none misshapen."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.training import global_vars

from mindspeed_adapter.checkpoints.legacy.experts import STACKED, sequential_name, ungrouped
from mindspeed_adapter.checkpoints.legacy.extended import check_stacks
from mindspeed_adapter.checkpoints.legacy.latent import unfused
from mindspeed_adapter.checkpoints.names import (
    CHUNK,
    chunk_keys,
    is_extra_state,
    is_optimizer,
    local_name,
)
from mindspeed_adapter.checkpoints.ranks import gather, raise_on_all_ranks
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.models.weights import EMBEDDING, OUTPUT

Shapes = Mapping[str, tuple[int, ...] | None]  # None fits any shape.


def shards_in(entries: Any) -> Iterator[ShardedTensor]:
    """Those in any part of a sharded state dict, with those that its factories make."""
    for value in nested_values([entries]):
        built = value.build() if isinstance(value, ShardedTensorFactory) else value
        yield from (part for part in nested_values([built]) if isinstance(part, ShardedTensor))


def weights_in(stored: dict[str, Any]) -> dict[str, Any]:
    """The entries of a `torch_dist` index that are the model's tensors."""
    tensors = {key: entry for key, entry in stored.items() if hasattr(entry, "size")}
    return {key: x for key, x in tensors.items() if not (is_optimizer(key) or is_extra_state(key))}


def fit_rank_file(
    state: dict[str, Any], path: str, chunks: list, strict: bool, allow_unused: bool
) -> None:
    """Give the weights of a `torch` file the names of the model's. A collective."""
    keys = chunk_keys(len(chunks))
    with raise_on_all_ranks():
        stored = sorted(filter(CHUNK.fullmatch, state))
        is_v = bool(getattr(chunks[0].config, "schedules_method", None))
        # MindSpeed-LLM's converter need not record the schedule, but the model's end shows it.
        has_end = any("final_layernorm" in name for name in state.get("model1", ()))
        if mpu.is_pipeline_first_stage() and len(stored) == 2 and has_end != is_v:
            raise AdapterError(
                f"{path} was saved {'without' if is_v else 'with'} --schedules-method dualpipev, "
                "which decides the layers in a rank's file. Load it so, and save it with "
                "--ckpt-format torch_dist, which any schedule loads."
            )
        if set(stored) != set(keys):
            raise AdapterError(
                f"{path} holds {len(stored)} virtual stage(s) {stored}, and the model has "
                f"{len(keys)}. Pass the --num-layers-per-virtual-pipeline-stage that it was "
                "saved with."
            )
        for key, chunk in zip(keys, chunks, strict=True):
            # Compared under the names of the local layers, whichever the model has.
            whole = chunk.state_dict()
            names = {sequential_name(local_name(name)): name for name in whole}
            own = {local: whole[name] for local, name in names.items()}
            weights = {local_name(name): x for name, x in state[key].items()}
            tp = mpu.get_tensor_model_parallel_group()
            weights = unfused(weights, chunk.config, tp.rank(), tp.size())
            if any(map(STACKED.fullmatch, weights)):
                check_stacks(path, state.get("args"), global_vars.get_args())
            fitted = _fit(ungrouped(weights, own), own, path, strict, allow_unused)
            state[key] = {names[local]: x for local, x in fitted.items()}
    if getattr(chunks[0], "share_embeddings_and_output_weights", False):
        _check_tied_copies([state[key] for key in keys], path)


def _fit(stored: dict, own: dict, path: str, strict: bool, allow_unused: bool) -> dict:
    weights = {key: value for key, value in stored.items() if isinstance(value, torch.Tensor)}
    # A converter may write a tied weight twice.
    has_spare = OUTPUT not in own and weights.keys() >= {OUTPUT, EMBEDDING}
    if has_spare and torch.equal(weights[OUTPUT], weights[EMBEDDING]):
        del weights[OUTPUT]
    have, want = _shapes(weights), _shapes(own)
    if not strict:
        want = {key: shape for key, shape in want.items() if key in have}
    _compare(path, have, want, allow_unused or not strict)
    extra = {key: stored.get(key, own[key]) for key in own if is_extra_state(key)}
    return {key: weights[key] for key in want} | extra


def _shapes(state: dict) -> Shapes:
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return {key: tuple(value.shape) for key, value in tensors.items() if not is_extra_state(key)}


def _check_tied_copies(chunks: list[dict], path: str) -> None:
    """The first and the last stage each load their copy, and nothing makes the two equal later."""
    own = [chunk[key][0].clone() for chunk in chunks for key in (EMBEDDING, OUTPUT) if key in chunk]
    first: dict[int, torch.Tensor] = {}
    for rank, rows in gather((mpu.get_tensor_model_parallel_rank(), own)):
        for row in rows:
            if not torch.allclose(first.setdefault(rank, row).float(), row.float(), 1e-2, 1e-4):
                raise AdapterError(
                    f"The {OUTPUT} in {Path(path).parents[1]} is not its {EMBEDDING}, and the "
                    "model ties the two. Pass --untie-embeddings-and-output-weights."
                )


def check_shards(
    sharded: dict[str, Any], stored: dict[str, Any], folder: str, strict: bool, allow_unused: bool
) -> None:
    """Compare what the ranks will ask for with what a `torch_dist` folder holds. A collective."""
    have = {key: tuple(entry.size) for key, entry in weights_in(stored).items()}
    own = {
        # The padding of the vocabulary depends on the layout.
        shard.key: None if shard.allow_shape_mismatch else tuple(shard.global_shape)
        for shard in shards_in([sharded[key] for key in filter(CHUNK.fullmatch, sharded)])
        if not is_extra_state(shard.key)
    }
    want = {key: shape for shapes in gather(own) for key, shape in shapes.items()}
    if strict:
        _compare(folder, have, want, allow_unused)
    tokens = getattr(global_vars._GLOBAL_TOKENIZER, "vocab_size", 0)
    if (rows := have.get(EMBEDDING, (tokens,))[0]) < tokens:
        log_rank_0(
            f"the tokenizer has {tokens} tokens and the embedding in {folder} "
            f"has {rows} rows. The other tokens start at zero."
        )


def _compare(source: str, have: Shapes, want: Shapes, allow_unused: bool) -> None:
    unused = have.keys() - want.keys()
    if unused and allow_unused:
        log_rank_0(f"these weights in {source} are unused: {_few(unused)}.")
        unused = set()
    misshapen = [
        f"{key} is {have[key]} and the model's is {shape}"
        for key, shape in want.items()
        if shape is not None and have.get(key, shape) != shape
    ]
    kinds = {"Missing": want.keys() - have.keys(), "Misshapen": misshapen, "Unused": unused}
    found = [f"{kind}: {_few(names)}." for kind, names in kinds.items() if names]
    if found:
        hint = " To drop unused weights, pass --dist-ckpt-strictness log_all." if unused else ""
        raise AdapterError(
            f"The weights in {source} do not fit the model. {' '.join(found)} "
            f"Pass the model flags that the checkpoint was made with.{hint}"
        )


def _few(names: Collection[str], limit: int = 5) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(sorted(names)[:limit]) + more
