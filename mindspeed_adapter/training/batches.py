"""What happens to a micro-batch of either kind of data, between the loader and the model."""

import math
from argparse import Namespace
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import flatten_batch_for_packed_sequences, get_batch_on_this_cp_rank
from megatron.training import get_args
from megatron.training.training import update_seqlen_stats_from_cu_seqlens

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import WITHOUT_TE
from mindspeed_adapter.platforms.devices import default_device, upload


def cp_shard_batch(batch: dict[str, Any], counts: bool) -> dict[str, Any]:
    """This context-parallel rank's tokens, on the device. Packing's offsets stay on the host.

    With `counts`, they enter the logged throughput.
    """
    size, length = batch["tokens"].shape
    batch = flatten_batch_for_packed_sequences(batch)
    for name in batch.keys() & {"padding_mask", "answers"}:
        batch[name] = batch[name].view_as(batch["tokens"])
    if counts and "cu_seqlens" in batch:
        update_seqlen_stats_from_cu_seqlens(batch["cu_seqlens"][0])
    elif counts and ("answers" in batch or getattr(get_args(), "no_pad_to_seq_lengths", False)):
        update_seqlen_stats_from_cu_seqlens(torch.arange(size + 1) * length)
    batch = get_batch_on_this_cp_rank(batch, False, mpu.get_context_parallel_group())
    on_host = {"cu_seqlens"} if WITHOUT_TE.holds() else set()
    for name in batch.keys() - on_host:
        batch[name] = upload(batch[name], default_device())
    return batch | {"sample_length": length}


def check_ids(sample: dict[str, torch.Tensor], args: Namespace) -> None:
    """Under tensor parallelism an id past the vocabulary would train as a row of zeros."""
    rows = min(getattr(args, "unpadded_vocab_size", math.inf), args.padded_vocab_size)
    largest = int(torch.maximum(sample["tokens"], sample["labels"]).max())  # Still on the host.
    if largest >= rows:
        raise AdapterError(
            f"The data has the token id {largest}, and the vocabulary has {rows} rows. Train with "
            "the tokenizer that prepared the data, and a --vocab-size that covers it."
        )


def documents(batch: dict[str, Any]) -> PackedSeqParams | None:
    """What the model must know of a packed batch."""
    if "cu_seqlens" not in batch:
        return None
    cu_seqlens = batch["cu_seqlens"][0]
    longest = int(cu_seqlens.diff().max())
    return PackedSeqParams(
        "thd",
        cu_seqlens,
        cu_seqlens,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        tokens_per_sample=batch["sample_length"],
    )
