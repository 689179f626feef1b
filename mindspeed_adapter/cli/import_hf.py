"""`import-hf`: a Hugging Face model to a Megatron checkpoint."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="HF_DIR", help="a Hugging Face folder, or a Hub id")
    parser.add_argument("checkpoint", metavar="CKPT_DIR", type=Path, help="a new or empty folder")


def run(args: argparse.Namespace) -> int:
    from mindspeed_adapter.hf.importing import import_model

    import_model(args.model, args.checkpoint)
    print(f"Wrote {args.checkpoint}. Train with --load {args.checkpoint} --hf-model {args.model}")
    return 0
