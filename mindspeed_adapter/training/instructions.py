"""Instruction tuning: its datasets, and batches of them on each rank."""

import math
from argparse import Namespace
from collections import defaultdict, deque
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

from mindspeed_adapter.data.samples import Samples, Sequences
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers import router_statistics
from mindspeed_adapter.layers.objective import summed
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.platforms.devices import default_device, upload
from mindspeed_adapter.training.batches import check_ids, cp_shard_batch

COLUMNS = ("tokens", "labels", "loss_mask", "position_ids")
_read_ahead: dict[int | None, deque] = defaultdict(deque)  # By virtual stage.


def build_datasets(sizes: list[int | None], vp_stage: int | None = None) -> list[Sequences | None]:
    """Every rank reads its own batches, so none has to be told their length."""
    args = get_args()
    datasets: list[Sequences | None] = []
    shared = Samples(args.data_path, args.seq_length) if args.data_path else None
    shares = convert_split_vector_to_split_matrix(parse_and_normalize_split(args.split or "1,0,0"))
    for split, size, share in zip(Split, sizes, shares, strict=True):
        paths = getattr(args, f"{split.name}_data_path")
        samples, indices = Samples(paths, args.seq_length) if paths else shared, numpy.empty(0, int)
        if samples is not None:
            indices = numpy.flatnonzero(samples.lengths)
            if not paths:
                indices = indices[slice(*(round(x * len(indices)) for x in share or (0, 0)))]
        if samples is None or not len(indices):
            if split is Split.train and not args.skip_train:
                raise AdapterError(f"--split {args.split} leaves no sample to train on.")
            datasets.append(None)
            continue
        seed = None if args.no_shuffle or split is not Split.train else args.seed
        resets = args.reset_position_ids or args.dataloader_inter_document_masking
        dataset = Sequences(samples, indices, split, size, seed, args.pack, resets)
        datasets.append(dataset)
        if not vp_stage:
            counts = f"{len(indices):,} samples in {len(dataset.rows):,} sequences"
            if cut := samples.truncated + samples.dropped:
                counts += (
                    f". Its files have {cut:,} too long, of which {samples.dropped:,} are dropped"
                )
            log_rank_0(f"the {split.name} split has {counts}.")
    return datasets


vars(build_datasets)["is_distributed"] = True


def next_batch(samples: Any, vp_stage: int | None, is_training: bool) -> dict[str, Any]:
    args = get_args()
    sample = _next_of_step(samples, vp_stage) if is_training else next(samples)
    check_ids(sample, min(args.unpadded_vocab_size, args.padded_vocab_size))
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
    return cp_shard_batch(batch, counts=is_training and not vp_stage)


def _next_of_step(samples: Any, vp_stage: int | None) -> dict[str, Any]:
    """Routers weigh their losses by the whole step's counts, so its samples are read ahead."""
    args, ahead = get_args(), _read_ahead[vp_stage]
    if not (args.num_experts and args.calculate_per_token_loss):
        return next(samples)
    if not ahead:
        ahead.extend(next(samples) for _ in range(get_num_microbatches()))
        sums = [
            sum(float(sample[name].sum()) for sample in ahead) for name in ("loss_mask", "length")
        ]
        counts = upload(torch.tensor(sums), default_device())
        trained, real = summed(counts, mpu.get_data_parallel_group()).clamp(min=1)
        router_statistics.trained_share = trained / real
    return ahead.popleft()


def _multiple(args: Namespace) -> int:
    cp = args.context_parallel_size
    slices = cp * (args.tensor_model_parallel_size if args.sequence_parallel else 1)
    return math.lcm(args.pad_to_multiple_of, slices, 2 * cp if cp > 1 else 1)
