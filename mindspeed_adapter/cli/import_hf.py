"""`import-hf`: a Hugging Face model to a Megatron checkpoint."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="HF_DIR", help="a Hugging Face folder, or a Hub id")
    parser.add_argument("checkpoint", metavar="CKPT_DIR", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--mtp-num-layers",
        type=int,
        default=0,
        help="how many of the model's multi-token prediction layers to keep (default: none)",
    )


def run(args: argparse.Namespace) -> int:
    from mindspeed_adapter.hf.importing import import_model

    import_model(args.model, args.checkpoint, args.mtp_num_layers)
    flags = f"--load {args.checkpoint} --hf-model {args.model}"
    flags += f" --mtp-num-layers {args.mtp_num_layers}" if args.mtp_num_layers else ""
    print(f"Wrote {args.checkpoint}. Train with {flags}")
    return 0
