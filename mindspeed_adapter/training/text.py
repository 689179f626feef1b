"""Pretraining text: Megatron's indexed datasets, and batches of them on each rank."""

import dataclasses
import json
import os
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank
from megatron.training import get_args, get_tokenizer
from megatron.training.argument_utils import core_transformer_config_from_args
from megatron.training.utils import get_blend_and_blend_per_split, is_first_or_last_pipeline_stage

from mindspeed_adapter import refused
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.platforms.devices import default_device, upload
from mindspeed_adapter.training.batches import check_ids, cp_shard_batch

# Dataset settings whose flag has another name. The rest are copied by name.
RENAMED = {
    "random_seed": "seed",
    "sequence_length": "seq_length",
    "path_to_cache": "data_cache_path",
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "inter_document_masking": "dataloader_inter_document_masking",
    "fast_cache_load": "dataloader_fast_cache_load",
    "defer_npy_index_mmap": "dataloader_defer_npy_index_mmap",
}


def is_tuning(args: Namespace) -> bool:
    return getattr(args, "is_instruction_dataset", False)


def check_launcher_flags(args: Namespace) -> None:
    """Refuse what this launcher cannot train on."""
    problems = list(refused.problems(refused.IN_LAUNCHERS, args, "by this launcher"))
    has_peers = "MASTER_ADDR" in os.environ or torch.distributed.is_initialized()
    if not has_peers and not args.fake_process_group:
        problems.append("MASTER_ADDR is not set. Launch with `torchrun --nproc-per-node N`.")
    if "stage" in args and "is_instruction_dataset" not in args:
        problems.append("Tuning needs all of the patches. Unset MINDSPEED_ADAPTER_STOCK.")
    steps = args.train_iters or (args.train_samples or 0) // args.global_batch_size
    if not args.skip_train and steps < 1:
        problems.append(
            "The run has no step. Pass --train-iters of at least 1, or --train-samples of at least "
            f"one global batch ({args.global_batch_size})."
        )
    raise_problems(problems)


def build_datasets(sizes: list[int | None], vp_stage: int | None) -> Any:
    """The training, validation and test datasets, with at least `sizes` samples."""
    args = get_args()
    names = [field.name for field in dataclasses.fields(GPTDatasetConfig) if field.init]
    flags = {name: RENAMED.get(name, name) for name in names}
    settings = {name: getattr(args, flag) for name, flag in flags.items() if hasattr(args, flag)}
    settings["blend"], settings["blend_per_split"] = get_blend_and_blend_per_split(args)
    if args.per_dataset_sequences_path:
        counts = Path(args.per_dataset_sequences_path).read_bytes()
        settings["sequences_per_dataset"] = json.loads(counts)
    config = GPTDatasetConfig(**settings | {"tokenizer": get_tokenizer()})
    # Megatron would go straight to the evaluation.
    shares = config.split_matrix or config.blend_per_split
    if not args.skip_train and shares and shares[0] is None:
        raise AdapterError(
            "There is no data to train on. Give training the first share of --split, or pass "
            "--train-data-path. To evaluate only, pass --skip-train."
        )
    kind = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, sizes, partial(_reads, vp_stage), config).build()


def _needs_data(vp_stage: int | None) -> bool:
    args = get_args()
    if script_flag("schedules_method"):  # Both ends of the model are on the first rank.
        return mpu.is_pipeline_first_stage() or args.dataloader_inter_document_masking
    if is_first_or_last_pipeline_stage(vp_stage) or args.dataloader_inter_document_masking:
        return True
    return bool(args.mtp_num_layers) and mtp_on_this_rank(
        layout=core_transformer_config_from_args(args).pipeline_model_parallel_layout,
        mtp_num_layers=args.mtp_num_layers,
        ignore_virtual=False,
        vp_stage=vp_stage,
    )


def _reads(vp_stage: int | None) -> bool:
    """Every rank reads packed samples, or it would wait for the device to learn their offsets."""
    is_first = mpu.get_tensor_model_parallel_rank() == 0
    return _needs_data(vp_stage) if is_first else get_args().dataloader_inter_document_masking


def next_batch(samples: Any, vp_stage: int | None, is_training: bool) -> dict[str, Any]:
    """The next micro-batch, on the device. It is empty on a stage that needs no data.

    One rank of each tensor-parallel group reads an unpacked one, and broadcasts it. Each
    context-parallel rank keeps its own tokens. Packed samples are laid end to end, as [1, B * S].
    """
    if not _needs_data(vp_stage):
        return {}
    args, device = get_args(), default_device()
    size = args.micro_batch_size if is_training else args.eval_micro_batch_size
    shape = (size, args.seq_length)
    layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "tokens": (shape, torch.int64),
        "labels": (shape, torch.int64),
        "position_ids": (shape, torch.int64),
        "loss_mask": (shape, torch.float32),
    }
    if args.create_attention_mask_in_dataloader:
        layout["attention_mask"] = ((size, 1, args.seq_length, args.seq_length), torch.bool)
    counts = is_training and not vp_stage
    if _reads(vp_stage):
        sample = next(samples)
        check_ids(sample, args)
        if args.dataloader_inter_document_masking:
            return cp_shard_batch({name: sample[name] for name in (*layout, "cu_seqlens")}, counts)
        batch = {name: upload(sample[name], device) for name in layout}
    else:
        batch = {name: torch.empty(s, dtype=d, device=device) for name, (s, d) in layout.items()}
    group = mpu.get_tensor_model_parallel_group()
    if group.size() > 1:
        for tensor in batch.values():
            torch.distributed.broadcast(tensor, group=group, group_src=0)
    return cp_shard_batch(batch, counts)
