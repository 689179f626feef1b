"""Each family computes what transformers computes, under any layout, and comes back unchanged."""

import json

import pytest
import torch

from mindspeed_adapter.patching import wrap
from tests.hf.models import (
    NO_TEXT,
    RUN,
    TOKENS,
    assert_close,
    assert_identical,
    command,
    our_losses,
    save_model,
    saving,
    tensors,
    their_losses,
    train_on,
)
from tests.support.layouts import INTERLEAVED, PP2, TP2
from tests.support.ranks import run_ranks
from tests.support.training import words

UNEVEN = f"{PP2} --decoder-first-pipeline-num-layers 1"


@pytest.mark.parametrize(
    ("kind", "ranks", "layout", "form"),
    [
        ("llama2", 2, TP2, "torch_dist"),
        ("llama3", 4, f"{TP2} {INTERLEAVED}", "torch"),
        ("llama3", 2, f"{INTERLEAVED} --use-distributed-optimizer", "torch_dist"),
        ("biased", 2, TP2, "torch"),  # Both ranks share its one key-value head.
        ("mistral", 2, f"{TP2} --sequence-parallel", "torch_dist"),
        ("qwen2", 2, TP2, "torch"),
        ("qwen2", 2, UNEVEN, "torch"),
        ("qwen3", 2, TP2, "torch_dist"),
    ],
)
def test_losses_are_transformers_and_the_export_is_the_source(
    published, tmp_path, kind, ranks, layout, form
):
    source = published(kind)
    ours = our_losses(ranks, "--hf-model", source, NO_TEXT, layout, saving(tmp_path / "ckpt", form))
    assert_close(ours, their_losses(source))

    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_identical(tensors(tmp_path / "out"), tensors(source))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "out" / name).read_text()) == json.loads(
            (source / name).read_text()
        )


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [
        ("llama3", PP2, "--use-checkpoint-args"),
        ("qwen2", TP2, "--use-checkpoint-args"),
        ("qwen3", f"{INTERLEAVED} --ckpt-format torch", "--hf-model {}/huggingface"),
    ],
)
def test_an_import_trains_under_another_layout(published, tmp_path, kind, layout, settings):
    assert command("import-hf", published(kind), tmp_path) == 0
    ours = our_losses(2, "--load", tmp_path, settings.format(tmp_path), NO_TEXT, layout)
    assert_close(ours, their_losses(published(kind)))


def train_with_qkv_not_interleaved(flags):
    @wrap(
        "mindspeed_adapter.models.decoder:linear", reason="A mistake that a round trip would hide."
    )
    def ungrouped(original, *args, **kwargs):
        return original(*args, **kwargs | {"groups": 1})

    return train_on(TOKENS, flags)


def test_the_comparison_sees_a_wrong_table(published):
    flags = words(RUN, "--hf-model", published("qwen3"), NO_TEXT)
    ours = run_ranks(1, train_with_qkv_not_interleaved, flags).results[0]
    assert (ours - their_losses(published("qwen3"))).abs().max() > 0.1


def test_half_precision_masters_start_from_the_model(tmp_path):
    """An optimizer that kept its random masters would write them back at the first step."""
    source = save_model(tmp_path / "source", dtype=torch.bfloat16, shard="20KB")
    assert len(list(source.glob("*.safetensors"))) > 2
    padding = "--make-vocab-size-divisible-by 128"
    our_losses(2, "--hf-model", source, NO_TEXT, TP2, "--bf16", padding, saving(tmp_path / "ckpt"))
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out", "--max-shard-mb 0.03") == 0
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert_identical(tensors(tmp_path / "out"), tensors(source))
    assert torch.equal(their_losses(tmp_path / "out"), their_losses(source))


SCRATCH = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48
    --max-position-embeddings 32 --normalization RMSNorm --swiglu --position-embedding-type rope
    --disable-bias-linear --attention-dropout 0 --hidden-dropout 0 --init-method-std 0.2
    --vocab-size 520 --make-vocab-size-divisible-by 1
"""


@pytest.mark.parametrize(
    ("flags", "model_type"),
    [
        ("--use-rope-scaling --rotary-base 5000 --original-max-position-embeddings 24", "llama"),
        ("--window-size 3,0 --untie-embeddings-and-output-weights", "mistral"),
        ("--qk-layernorm --kv-channels 16 --window-size 3,0 --window-attn-skip-freq 2", "qwen3"),
        (
            "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 8 "
            "--rope-scaling-mscale 1.5 --make-vocab-size-divisible-by 128",
            "llama",
        ),
    ],
)
def test_a_model_from_scratch_exports(tmp_path, capsys, flags, model_type):
    ours = our_losses(1, SCRATCH, NO_TEXT, flags, saving(tmp_path / "ckpt"))
    assert command("export-hf", tmp_path / "ckpt" / "iter_0000001", tmp_path / "out") == 0
    assert "no tokenizer" in capsys.readouterr().err
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == model_type
    assert_close(ours, their_losses(tmp_path / "out"))
