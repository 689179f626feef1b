"""The table of models against features. Each cell is what a launch's validation answers."""

import functools
import io
import json
import logging
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path

from megatron.training import argument_utils, arguments

from mindspeed_adapter import features
from mindspeed_adapter.cli.table import markdown_table
from mindspeed_adapter.errors import AdapterError, naming_refusals
from mindspeed_adapter.hf.config import read_config
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.models.family import Family, families, family_of
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.scripts import preload  # noqa: F401  (It makes the parser quick to build.)

BASE = """--bf16 --seq-length 256 --micro-batch-size 1 --train-iters 1 --lr 1e-5
    --tokenizer-type NullTokenizer --mock-data"""
PP = "--pipeline-model-parallel-size 2"
COLUMNS = {
    "TP": "--tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1",
    "PP": PP,
    "CP": "--context-parallel-size 2",
    "EP": "--expert-model-parallel-size 2",
    "Packing": "--reset-attention-mask",
    "LoRA": "--lora-target-modules all",
    "MTP": "--mtp-num-layers 1",
    "MXFP8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "DualPipeV": f"{PP} --schedules-method dualpipev --untie-embeddings-and-output-weights",
}
# transformers' default config stands for each family. These have none, or need more entries.
EXPERTS = {"moe_intermediate_size": 512, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
GROUPS = {"num_experts": 8, "num_shared_experts": 1, "n_group": 1, "topk_group": 1}
HEADS = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
ENTRIES: dict[str, dict] = {
    "deepseek_v2": EXPERTS,
    "bailing_moe": EXPERTS | GROUPS,
    "plm": HEADS | {"kv_lora_rank": 512, "hidden_act": "relu2"},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe"] + ["moe"] * 15},
}


def _options(family: Family, folder: Path) -> dict:
    config = {"model_type": family.model_type, "num_hidden_layers": 16}
    config |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    config |= ENTRIES.get(family.model_type, {})
    (folder / "config.json").write_text(json.dumps(config))
    return read_config(config)[1]


def _validate(words: list[str]) -> None:
    with (
        swapped(sys, argv=["table", *words]),
        swapped(features, dry_run=True),
        swapped(Source, download=lambda *_: None, open=lambda *_: None),
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        naming_refusals(),
    ):
        args = arguments.parse_args()
        args.world_size = 2
        arguments.validate_args(args)
        argument_utils.core_transformer_config_from_args(args)
        family_of(args).model_config(args)


def _row(family: Family) -> dict[str, str]:
    names = ", ".join(f"`{name}`" for name in (family.model_type, *family.renamed))
    row = {"`model_type`": names}
    with tempfile.TemporaryDirectory() as folder:
        options, words = _options(family, Path(folder)), ["--hf-model", folder, *BASE.split()]
        _validate(words)  # Otherwise no cell would mean anything.
        parts = {"EP": options["num_experts"], "MTP": options["mtp_num_layers"]}
        for name, flags in COLUMNS.items():
            row[name] = "yes" if parts.get(name, True) else ""
            try:
                _validate(words + flags.split() * bool(row[name]))
            except AdapterError:
                row[name] = "no"
    return row | {"`--model-type-hf`": ", ".join(f"`{name}`" for name in family.aliases)}


@functools.cache
def table() -> str:
    logging.disable(logging.WARNING)
    try:
        rows = [_row(x) for _, x in sorted(families().items()) if not x.carried]
    finally:
        logging.disable(logging.NOTSET)
    return markdown_table(rows, align=False)
