"""MindSpeed-LLM's convert_ckpt_v2.py: `python -m mindspeed_adapter.convert_ckpt_v2 FLAGS`."""

from argparse import ArgumentParser
from pathlib import Path

from mindspeed_adapter.cli.scripts import run_script
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import dest_of, logger

NO_EFFECT = {
    "a torch_dist checkpoint loads under any layout": """
        --target-tensor-parallel-size --target-pipeline-parallel-size --target-expert-parallel-size
        --expert-tensor-parallel-size --moe-tp-extend-ep --moe-grouped-gemm --num-layer-list
        --noop-layers --mla-mm-split --num-layers-per-virtual-pipeline-stage --schedules-method
        --save-layer-by-layer --transformer-impl""",
    "the model's own files say it": """
        --model-type-hf --first-k-dense-replace --num-layers --lora-r --lora-alpha
        --lora-target-modules""",
}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def main() -> None:
    from mindspeed_adapter.hf.exporting import export_model
    from mindspeed_adapter.hf.importing import import_model

    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--load-model-type", choices=["hf", "mg"], default="hf")
    add("--save-model-type", choices=["hf", "mg"], default="mg")
    add("--load-dir", required=True)
    add("--save-dir", required=True, type=Path, help="a new or empty folder")
    add("--hf-cfg-dir", "--hf-dir", help="the Hugging Face model that a checkpoint came from")
    add("--mtp-num-layers", type=int, default=0, help="prediction layers to import")
    add("--params-dtype", choices=DTYPES, help="of an export. An import keeps the model's")
    add("--lora-load", type=Path, help="adapters to merge into --load-dir")
    add("--save-lora-to-hf", action="store_true", help="write them as a PEFT adapter instead")
    for reason, flags in NO_EFFECT.items():
        for flag in flags.split():
            add(flag, nargs="*", help=f"no effect: {reason}")
    args = parser.parse_args()
    if args.load_model_type == args.save_model_type:
        raise AdapterError("One side must be hf, and the other mg. No layout needs converting.")
    for reason, flags in NO_EFFECT.items():
        if given := [flag for flag in flags.split() if getattr(args, dest_of(flag)) is not None]:
            logger.warning(f"{' '.join(given)}: no effect, since {reason}.")
    if args.load_model_type == "mg":
        base = Path(args.load_dir)
        options = (args.hf_cfg_dir, DTYPES.get(args.params_dtype), 1e9, args.save_lora_to_hf)
        export_model(args.lora_load or base, args.save_dir, *options, args.lora_load and base)
    elif args.lora_load or args.save_lora_to_hf:
        raise AdapterError("Adapters are only exported. Remove --lora-load and --save-lora-to-hf.")
    else:
        import_model(args.load_dir, args.save_dir, args.mtp_num_layers)
    print(f"Wrote {args.save_dir}.")


if __name__ == "__main__":
    run_script(main)
