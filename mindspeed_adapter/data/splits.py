"""Megatron's datasets: whether their files exist, and splits that hold no document."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.datasets.utils import Split
from megatron.training import get_args
from megatron.training.utils import get_blend_and_blend_per_split

from mindspeed_adapter.data.indexed import damage
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import log_rank_0


def check_files(args: Namespace) -> Iterator[str]:
    is_checked_elsewhere = args.sft or getattr(args, "is_instruction_dataset", False)
    if args.mock_data or is_checked_elsewhere or args.dataloader_type == "external":
        return
    pending = tuple(f"{prefix}_" for _, prefix in getattr(args, "raw_data", ()))
    try:
        blend, per_split = get_blend_and_blend_per_split(args)
    except OSError as error:
        yield f"The list of data files cannot be read: {error}."
        return
    for prefixes, _ in filter(None, [blend, *(per_split or ())]):
        # Other scripts read other formats, so a path that exists as it is given is theirs to judge.
        for prefix in (p for p in prefixes if "://" not in p and not p.startswith(pending)):
            if problem := _prefix_problem(prefix):
                yield problem


def _prefix_problem(prefix: str) -> str | None:
    if prefix.endswith((".bin", ".idx")):
        return f"The data path {prefix} must be a prefix. Pass {prefix[:-4]}."
    missing = [prefix + end for end in (".bin", ".idx") if not os.path.isfile(prefix + end)]
    if not missing:
        return damage(prefix)
    if os.path.exists(prefix):
        return None
    remedy = "Correct the path, or make it with `mindspeed-adapter preprocess`, on every node."
    if os.path.isfile(f"{prefix}_text_document.idx"):
        remedy = f"Pass {prefix}_text_document."
    return f"The data file {missing[0]} does not exist. {remedy}"


def is_empty(cls: Any, args: tuple) -> bool:
    """Whether `cls(*args)` would hold no document."""
    if not (isinstance(cls, type) and issubclass(cls, GPTDataset)):
        return cls is BlendedDataset and None in args[0]
    _, path, documents, _, split, config = args
    if documents is None or len(documents):
        return False
    if split == Split.train:
        raise AdapterError(
            f"--split {config.split} leaves no document of {path} to train on. "
            "Give training a larger share, or use more data."
        )
    return True


def build_loaders(build: Callable) -> Any:
    """`build` is Megatron's. Evaluation is switched off where its split is empty."""
    args = get_args()
    # Virtual stages call this in turn, and only the first has rank 0's data.
    if getattr(args, "has_loaders", False):
        do_valid = args.do_valid
        loaders = build()
        args.do_valid = do_valid
        return loaders
    loaders, args.has_loaders = build(), True
    if args.do_valid and not args.perform_rl_step:
        found = torch.tensor([int(any(x is not None for x in loaders[1] or ()))], device="cuda")
        torch.distributed.broadcast(found, 0)
        args.do_valid = found.item()
        for name, runs in (("validation", args.do_valid), ("test", args.do_test)):
            if not runs:
                log_rank_0(f"the {name} split is empty, so it is skipped.")
        if not args.do_valid:
            args.full_validation = False
    return loaders
