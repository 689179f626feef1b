"""`export-hf`: a Megatron checkpoint to a Hugging Face model."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CKPT_DIR", type=Path, help="a --save folder, or an iter_* in it"
    )
    parser.add_argument("model", metavar="HF_DIR", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--hf-model",
        metavar="DIR_OR_HUB_ID",
        help="take the tokenizer, the generation config and any setting that the checkpoint "
        "lacks from this model (default: the one that the run started from)",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="write a PEFT adapter, not LoRA's merged weights"
    )
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        help="default: the source model's if that rounds no weight, or else the checkpoint's",
    )
    parser.add_argument(
        "--max-shard-mb",
        type=float,
        default=1000,
        metavar="MB",
        help="the size of a safetensors file, which bounds the memory used (default: 1000)",
    )


def run(args: argparse.Namespace) -> int:
    from mindspeed_adapter.hf.exporting import export_model

    options = (args.hf_model, args.dtype, args.max_shard_mb * 1e6, args.adapter)
    export_model(args.checkpoint, args.model, *options)
    print(f"Wrote {args.model}.")
    return 0
