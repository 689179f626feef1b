"""Mamba2's weights, in and out: Hugging Face, `torch_dist`, and MindSpeed-LLM's `torch` files."""

import json
import math

import pytest
import torch

from mindspeed_adapter.checkpoints.locate import read_index
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.config import read_config
from tests.hf.models import (
    NO_TEXT,
    VOCAB,
    assert_close,
    assert_identical,
    command,
    our_losses,
    saving,
    tensors,
    their_losses,
)
from tests.support import mamba
from tests.support.layouts import INTERLEAVED, PP2, TP2
from tests.support.mamba import random_model, write_as_mindspeed
from tests.support.recipes import each_runner
from tests.support.training import losses


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    random_model(groups=2).save_pretrained(folder := tmp_path_factory.mktemp("mamba2"))
    return folder


@pytest.mark.parametrize(
    ("layout", "form"), [(TP2, "torch_dist"), (f"{TP2} {INTERLEAVED}", "torch")]
)
def test_losses_are_transformers_and_the_export_is_the_source(source, tmp_path, layout, form):
    ranks, saved = 4 if PP2 in layout else 2, saving(tmp_path / "ckpt", form)
    assert_close(
        our_losses(ranks, "--hf-model", source, NO_TEXT, layout, saved), their_losses(source)
    )
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_identical(tensors(tmp_path / "out"), tensors(source))
    configs = [
        json.loads((each / "config.json").read_text()) for each in (source, tmp_path / "out")
    ]
    inner = configs[0]["expand"] * configs[0]["hidden_size"]  # SGLang reads these two.
    assert configs[1] == configs[0] | {"intermediate_size": inner, "rms_norm": True}


def test_an_import_has_upstreams_keys_and_trains(source, tmp_path):
    assert command("import-hf", source, tmp_path) == 0
    keys = read_index(tmp_path / "release").state_dict_metadata
    prefix = "decoder.layers.3.mixer."
    assert {k.removeprefix(prefix) for k in keys if prefix in k and "_extra" not in k} == {
        *(f"in_proj.weight.{x}" for x in ("z", "x", "B", "C", "dt")),
        *(f"conv1d.{kind}.{x}" for kind in ("weight", "bias") for x in "xBC"),
        *("in_proj.layer_norm_weight", "dt_bias", "A_log", "D", "norm.weight", "out_proj.weight"),
    }
    ours = our_losses(4, "--load", tmp_path, "--use-checkpoint-args", NO_TEXT, TP2, INTERLEAVED)
    assert_close(ours, their_losses(source))


def test_a_model_from_scratch_exports(tmp_path, capsys):
    flags = f"{mamba.FLAGS} --mamba-num-groups 2 --vocab-size {VOCAB} --hidden-dropout 0"
    flags += " --make-vocab-size-divisible-by 1 --init-method-std 0.2"
    ours = our_losses(1, flags, NO_TEXT, saving(tmp_path / "ckpt"))
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_close(ours, their_losses(tmp_path / "out"))
    assert "one epsilon" not in capsys.readouterr().err

    our_losses(1, flags, NO_TEXT, "--norm-epsilon 1e-6", saving(tmp_path / "other"))
    assert command("export-hf", tmp_path / "other", tmp_path / "near") == 0
    assert "one epsilon" in capsys.readouterr().err


@pytest.mark.parametrize("entry", [{"time_step_limit": [0.001, 0.1]}, {"use_bias": True}])
def test_an_unsupported_setting_is_named(entry):
    with pytest.raises(AdapterError, match=next(iter(entry))):
        read_config({"model_type": "mamba2", **entry})
    assert read_config({"model_type": "mamba2", "time_step_limit": [0.0, math.inf]})


def test_mindspeeds_checkpoint_loads_and_exports(source, tmp_path):
    write_as_mindspeed(random_model(groups=2), tmp_path / "theirs")
    flags = f"""
        {mamba.FLAGS} --mamba-num-groups 2 --untie-embeddings-and-output-weights --hidden-dropout 0
        --vocab-size {VOCAB} --make-vocab-size-divisible-by 1 --finetune
    """
    assert_close(our_losses(1, flags, NO_TEXT, "--load", tmp_path / "theirs"), their_losses(source))
    assert command("export-hf", tmp_path / "theirs", tmp_path / "out", "--hf-model", source) == 0
    assert_identical(tensors(tmp_path / "out"), tensors(source))


@each_runner
def test_the_recipe_continues_from_mindspeeds_checkpoint(run, corpus, tmp_path):
    sizes = {"hidden_size": 64, "expand": 2, "num_heads": 2, "head_dim": 64, "state_size": 128}
    model = random_model(tied=True, vocab_size=512, conv_kernel=4, layer_norm_epsilon=1e-5, **sizes)
    variables = {
        "DATA": corpus / "text_text_document",
        "TOKENIZER_MODEL": corpus / "tokenizer.model",
        "LOAD_DIR": write_as_mindspeed(model, tmp_path / "theirs"),
    }
    log = run("mamba2.sh", variables, "--save", tmp_path / "saved")
    assert list(losses(log)) == list(range(1, 16))
    assert log.count("throughput per GPU (TFLOP/s/GPU)") == 15
    # Fifteen steps at the recipe's rate move each weight by no more than bf16 rounds it.
    assert command("export-hf", tmp_path / "saved", tmp_path / "out") == 0
    trained, start = tensors(tmp_path / "out"), model.bfloat16().state_dict()
    assert trained.keys() == start.keys() - {"lm_head.weight"}
    assert all((x - start[name]).abs().max() < 0.01 for name, x in trained.items())
    assert not torch.equal(*(each["backbone.embeddings.weight"] for each in (trained, start)))
