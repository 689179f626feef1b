"""Instruction tuning: its datasets, and batches of them on each rank."""

import copy
import functools
import math
from argparse import Namespace
from collections import defaultdict, deque
from functools import partial
from typing import Any

import numpy
import torch
from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.utils import Split
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training import get_args

from mindspeed_adapter.data.launch import weighted
from mindspeed_adapter.data.samples import Samples, Sequences
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers import router_statistics
from mindspeed_adapter.layers.objective import summed
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.platforms.devices import default_device, upload
from mindspeed_adapter.training.batches import check_ids, cp_shard_batch

COLUMNS = ("tokens", "labels", "loss_mask", "position_ids", "answers")
MOST_REPEATS = 100
_read_ahead: dict[int | None, deque] = defaultdict(deque)  # By virtual stage.


def build_datasets(splits: list, sizes: list[int | None], vp_stage: int | None) -> list:
    """The `splits`, of `sizes` sequences. Every rank reads its own batches, of any length."""
    datasets = list(map(copy.copy, splits))
    for dataset, size in zip(datasets, sizes, strict=True):
        if dataset is None:
            continue
        dataset.size = size or dataset.size
        samples = dataset.samples
        counts = f"{sum(map(len, dataset.rows)):,} samples in {len(dataset.rows):,} sequences"
        if cut := samples.truncated + samples.dropped:
            counts += f". Its files have {cut:,} too long, of which {samples.dropped:,} are dropped"
        if not vp_stage:
            log_rank_0(f"the {dataset.split.name} split has {counts}.")
    return datasets


def read_splits(args: Namespace) -> list[Sequences | None]:
    """One round of each split's samples."""
    datasets: list[Sequences | None] = []
    read = functools.cache(partial(Samples, length=args.seq_length, is_paired=args.stage == "dpo"))
    shares = convert_split_vector_to_split_matrix(parse_and_normalize_split(args.split or "1,0,0"))
    for split, share in zip(Split, shares, strict=True):
        paths, weights = weighted(args.data_path or getattr(args, f"{split.name}_data_path"))
        parts = []
        if paths:
            samples = read(tuple(paths))
            indices = numpy.flatnonzero(samples.lengths)
            cuts: Any = indices.searchsorted(samples.starts[1:-1]) if weights else []
            bounds = share or (0, 0) if args.data_path else (0, 1)
            parts = [
                x[slice(*(round(b * len(x)) for b in bounds))] for x in numpy.split(indices, cuts)
            ]
        if split is Split.train and not args.skip_train and not (parts and all(map(len, parts))):
            raise AdapterError(f"--split {args.split} leaves no sample to train on.")
        if not any(map(len, parts)):
            datasets.append(None)
            continue
        if weights and split is Split.train:
            parts = _in_proportion(parts, weights, args.seed)
        seed = None if args.no_shuffle or split is not Split.train else args.seed
        resets = args.reset_position_ids or args.dataloader_inter_document_masking
        indices = numpy.concatenate(parts)
        datasets.append(Sequences(samples, indices, split, None, seed, args.pack, resets))
    return datasets


def _in_proportion(parts: list, weights: list[float], seed: int) -> list:
    """Samples are repeated, and none is left out."""
    scale = max(len(part) / weight for part, weight in zip(parts, weights, strict=True))
    if scale * sum(weights) > MOST_REPEATS * sum(map(len, parts)):
        raise AdapterError(
            f"The data's weights make an epoch over {MOST_REPEATS} times as long as the data. "
            "Raise the weight of the largest set, or shorten it."
        )
    draw = numpy.random.RandomState(seed).permutation
    counts = (round(scale * weight) for weight in weights)
    return [numpy.resize(draw(x), count) for x, count in zip(parts, counts, strict=True)]


def next_batch(samples: Any, vp_stage: int | None, is_training: bool) -> dict[str, Any]:
    args = get_args()
    sample = _next_of_step(samples, vp_stage) if is_training else next(samples)
    if "pair" in sample:
        sample = _side_by_side(sample)
    check_ids(sample, args)
    lengths, offsets = sample["length"], sample["cu_seqlens"]
    used = int(lengths.max())
    length = args.seq_length
    if args.no_pad_to_seq_lengths:
        length = min(length, used + -used % _multiple(args) or _multiple(args))
    batch = {name: x[:, :length].contiguous() for name, x in sample.items() if name in COLUMNS}
    if args.num_experts:
        batch["padding_mask"] = torch.arange(length) >= lengths[:, None]
    if args.dataloader_inter_document_masking:
        batch["cu_seqlens"] = offsets[:, : length + 1].clamp(max=length)
    batch = cp_shard_batch(batch, counts=is_training and not vp_stage)
    if "answers" in batch:
        batch["answer_lengths"] = upload(sample["answer_lengths"], default_device())
    return batch


def _side_by_side(sample: dict[str, Any]) -> dict[str, Any]:
    """Pairs [B, 2, ...] as sequences [2B, ...]. Pair p's answers are numbered 2p and 2p + 1."""
    pair, mask = sample["pair"], sample["loss_mask"]
    most = int(pair.max()) + 1
    answers = 2 * (pair + most * torch.arange(len(pair))[:, None, None]) + torch.arange(2)[:, None]
    lengths = answers.flatten().bincount(mask.flatten(), 2 * most * len(pair))
    flat = {name: x.flatten(0, 1) for name, x in (sample | {"answers": answers}).items()}
    return flat | {"answer_lengths": lengths.float().view(-1, 2)}


def _trained(sample: dict[str, Any], args: Namespace) -> float:
    """What the step's loss is a mean over. Each context-parallel rank counts every pair."""
    if "pair" not in sample:
        return float(sample["loss_mask"].sum())
    return args.context_parallel_size * int(_side_by_side(sample)["answer_lengths"].all(1).sum())


def _next_of_step(samples: Any, vp_stage: int | None) -> dict[str, Any]:
    """Routers weigh their losses by the whole step's counts, so its samples are read ahead."""
    args, ahead = get_args(), _read_ahead[vp_stage]
    if not (args.num_experts and args.calculate_per_token_loss):
        return next(samples)
    if not ahead:
        ahead.extend(next(samples) for _ in range(get_num_microbatches()))
        sums = [sum(_trained(x, args) for x in ahead), sum(float(x["length"].sum()) for x in ahead)]
        counts = upload(torch.tensor(sums), default_device())
        trained, real = summed(counts, mpu.get_data_parallel_group()).clamp(min=1)
        router_statistics.trained_share = trained / real
    return ahead.popleft()


def _multiple(args: Namespace) -> int:
    cp = args.context_parallel_size
    slices = cp * (args.tensor_model_parallel_size if args.sequence_parallel else 1)
    return math.lcm(args.pad_to_multiple_of, slices, 2 * cp if cp > 1 else 1)
