"""A sample's documents, as offsets instead of a mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.patching.swap import swapped


def with_document_ends(read: Callable[[], dict[str, Tensor]], config: Any) -> dict[str, Tensor]:
    """Read a `GPTDataset` sample, and add the offsets of the documents that its EOD tokens end.

    They are padded to S + 1 entries, as `--dataloader-inter-document-masking` pads its own. With
    `config.fix_sub_seq_length` above 0, documents have that length instead.
    """
    # The positions show the ends even where the dataset then overwrites an EOD that also pads.
    with swapped(config, inter_document_masking=False, reset_position_ids=True):
        sample = read()
    positions = sample["position_ids"]
    if (fixed := getattr(config, "fix_sub_seq_length", None) or 0) > 0:
        positions = sample["position_ids"] = torch.arange(len(positions)) % fixed
    length, starts = len(positions), (positions == 0).nonzero()[:, 0]
    cu_seqlens = torch.full((length + 1,), length, dtype=torch.int32)
    cu_seqlens[: len(starts)] = starts
    if not config.reset_position_ids:
        sample["position_ids"] = torch.arange(length)
    return sample | {"cu_seqlens": cu_seqlens, "max_seqlen": cu_seqlens.diff().max()}
