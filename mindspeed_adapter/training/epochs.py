"""A run's length and its evaluations', from the size of its data."""

import math
import os
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
from megatron.training.utils import get_blend_and_blend_per_split

from mindspeed_adapter.data import launch
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.training import instructions, text

ENDLESS = 10**15


def measured_datasets(args: Namespace) -> Callable:
    """Set the lengths that the flags leave to the data. Returns Megatron's dataset provider."""
    is_waiting = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if script_flag("raw_data") and is_waiting and os.environ.get("LOCAL_RANK", "0") != "0":
        launch.prepare(args, reports=False)  # Only under torchrun have the ranks met by now.
    build: Callable = text.build_datasets
    if text.is_tuning(args):
        splits = instructions.read_splits(args)
        build = partial(instructions.build_datasets, splits)
        args.split_sizes = [len(dataset or ()) for dataset in splits]
    else:
        args.split_sizes = _text_sizes(args)
    _set_lengths(args, args.split_sizes)

    def provide(sizes: list, vp_stage: int | None = None) -> Any:
        if not args.evaluates_whole:
            return build(sizes, vp_stage)
        # Each evaluation takes every sample once.
        counts, period = args.split_sizes[1:], args.eval_iters * args.eval_global_batch_size
        train, *others = build([sizes[0], *counts], vp_stage)
        held_out = zip(others, counts, (Split.valid, Split.test), strict=True)
        return train, *(_Padded(x, n, period, kind) if x and n else None for x, n, kind in held_out)

    # Every rank calls it: Megatron's builder synchronises them, and each reads its instructions.
    vars(provide)["is_distributed"] = True
    return provide


def _set_lengths(args: Namespace, sizes: list[int]) -> None:
    if args.num_train_epochs:
        if not sizes or not sizes[0]:
            raise AdapterError("--num-train-epochs needs local data of one sequence or more.")
        args.train_iters = math.ceil(
            round(args.num_train_epochs * sizes[0] / args.global_batch_size, 9)
        )
    args.evaluates_whole &= bool(sizes)
    if args.evaluates_whole:
        args.eval_iters = math.ceil(max(sizes[1:]) / args.eval_global_batch_size)
    if args.logs_by_length and args.train_iters:
        args.log_interval = min(max(args.train_iters // 100, 1), args.log_interval)


def _text_sizes(args: Namespace) -> list[int]:
    """Each split's sequences. Empty if the data is not in local files."""
    blend, per_split = get_blend_and_blend_per_split(args)
    blends = per_split or [blend] * 3
    paths = {path for each in blends if each for path in each[0]}
    if args.mock_data or not all(os.path.isfile(f"{path}.idx") for path in paths):
        return []
    shares: Any = [(0, 1)] * 3
    if blend:
        shares = convert_split_vector_to_split_matrix(parse_and_normalize_split(args.split))
    sizes = [0] * 3
    for path in paths:
        lengths = (dataset := IndexedDataset(path)).sequence_lengths  # Mapped while it lives.
        for split, (each, share) in enumerate(zip(blends, shares, strict=True)):
            if each and share and path in each[0]:
                tokens = int(lengths[slice(*(round(x * len(dataset)) for x in share))].sum())
                sizes[split] += max(tokens - 1, 0) // args.seq_length
    return sizes


class _Padded(torch.utils.data.Dataset):
    """Each `period` samples in a row are the first `count` once, and others with no loss."""

    def __init__(self, dataset: Any, count: int, period: int, split: Split) -> None:
        self.dataset, self.period, self.split = dataset, period, split
        self.count = min(count, len(dataset))

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int) -> dict[str, Any]:
        if (place := index % self.period) < self.count:
            return self.dataset[place]
        sample = self.dataset[0]
        return sample | {"loss_mask": torch.zeros_like(sample["loss_mask"])}
