"""Published config.json files, FP8 weights, and what is dropped or refused."""

import json
import shutil

import pytest
import torch

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.config import read_config, write_config
from mindspeed_adapter.hf.flags import adopt_model
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.models.describe import describe
from tests.hf import moe_models
from tests.hf.models import (
    NO_TEXT,
    RUN,
    assert_close,
    assert_identical,
    command,
    edit_config,
    edit_tensors,
    our_losses,
    saving,
    tensors,
    their_losses,
    train_on,
)
from tests.hf.moe_models import FROZEN_BIAS, KIMI, LAYERS, TEXT, trained
from tests.support.layouts import BOTH
from tests.support.ranks import run_ranks
from tests.support.training import words

BLOCK = (7, 5)  # It divides no matrix, and no rank's slice starts at its edge.
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
YARN = {"factor": 40, "original_max_position_embeddings": 4096, "type": "yarn"}
# Where DeepSeek-V3's file differs from transformers' defaults.
DEEPSEEK = KIMI | {
    "model_type": "deepseek_v3",
    "max_position_embeddings": 163840,
    "num_nextn_predict_layers": 1,
    "quantization_config": FP8 | {"weight_block_size": [128, 128]},
    "rope_scaling": YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    "rope_theta": 10000,
}


def test_the_table_has_the_tensors_of_the_published_deepseek():
    """DeepSeek-R1's files hold 91,991 tensors, scales included, of 684,531,386,000 numbers."""
    family, settings = read_config(DEEPSEEK)
    shapes = {}
    for weight in family.weights(describe(settings)):
        shapes |= {**weight.parts, **dict.fromkeys(weight.copies, weight.shape)}
    quantized = [x for name, x in shapes.items() if "_proj" in name and "eh_proj" not in name]
    scales = [(-(-rows // 128), -(-columns // 128)) for rows, columns in quantized]
    assert len(shapes) + len(scales) == 91_991
    assert sum(torch.Size(x).numel() for x in (*shapes.values(), *scales)) == 684_531_386_000
    assert shapes["model.layers.61.mlp.experts.255.down_proj.weight"] == (7168, 2048)


def quantize(folder):
    """Make the projections FP8. Returns what they then stand for, in float32."""
    stored, meant = {}, {}
    for name, tensor in tensors(folder).items():
        if "_proj" in name:
            grid = [-(-n // size) for n, size in zip(tensor.shape, BLOCK, strict=True)]
            scales = 0.001 + torch.rand(grid) / 100
            each = torch.kron(scales, torch.ones(BLOCK))[: len(tensor), : tensor.shape[1]]
            values = (tensor / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored |= {name: values, f"{name}_scale_inv": scales}
            meant[name] = values.float() * each
    edit_tensors(folder, stored)
    edit_config(folder, quantization_config=FP8 | {"weight_block_size": BLOCK})
    return meant


@pytest.fixture
def kimi(tmp_path):
    return shutil.copytree(trained("kimi")[0], tmp_path / "kimi")


def test_fp8_is_dequantised_slice_by_slice(kimi, tmp_path):
    meant = tensors(trained("kimi")[0]) | quantize(kimi)
    assert command("import-hf", kimi, tmp_path / "ckpt") == 0
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_identical(tensors(tmp_path / "out"), meant)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["model_type"] == "deepseek_v3"
    assert not {"auto_map", "quantization_config"} & config.keys()

    flags = words(RUN, "--hf-model", kimi, NO_TEXT, BOTH)
    outcome = run_ranks(2, train_on, TEXT, flags)
    assert_close(outcome.results[0], their_losses(tmp_path / "out", TEXT))
    assert "quantized tensors are widened" in outcome.log
    assert "auto_map is not run" in outcome.log


NAME = "model.layers.1.mlp.experts.5.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NAME: None}, f"{NAME} is missing"),
        ({f"{NAME}_scale_inv": None}, f"its {NAME}_scale_inv is missing"),
        ({f"{NAME}_scale_inv": torch.ones(7, 2)}, "factors have the shape [2, 7]"),
        ({NAME: torch.ones(12, 32)}, f"has the tensor {NAME}_scale_inv"),
    ],
)
def test_weights_and_scales_must_pair_up(kimi, changes, message):
    quantize(kimi)
    edit_tensors(kimi, changes)
    source = Source(str(kimi))
    with pytest.raises(AdapterError) as error:
        source.open(describe(source.options))
    assert message in str(error.value)


def test_prediction_layers_are_dropped_with_a_notice(tmp_path, capsys):
    moe_models.with_prediction_layer("glm", source := tmp_path / "source")
    assert command("import-hf", source, tmp_path / "ckpt", "--mtp-num-layers 2") != 0
    assert "has 1 multi-token" in capsys.readouterr().err
    assert command("import-hf", source, tmp_path / "ckpt") == 0
    assert "are dropped. --mtp-num-layers 1 keeps them" in capsys.readouterr().err
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    kept = {name: x for name, x in tensors(source).items() if f"layers.{LAYERS}." not in name}
    assert_identical(tensors(tmp_path / "out"), kept)
    assert json.loads((tmp_path / "out/config.json").read_text())["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "quantization_config"),
        ({"quantization_config": FP8}, "weight_block_size"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"rope_interleave": False}, "rope_interleave"),
        ({"rope_scaling": YARN | {"mscale_all_dim": 1.0}}, "only one of"),
        ({"rope_scaling": YARN | {"attention_factor": 2.0}}, "attention_factor"),
    ],
)
def test_what_megatron_would_compute_otherwise_is_refused(entries, message):
    with pytest.raises(AdapterError, match=message):
        read_config(DEEPSEEK | entries)


def adopted(monkeypatch, kind, flags):
    from megatron.training.arguments import parse_args

    monkeypatch.setattr("sys.argv", words("train --hf-model", trained(kind)[0], NO_TEXT, flags))
    adopt_model(args := parse_args())
    return args


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--first-k-dense-replace 0", "--moe-layer-freq 1 contradicts"),
        ("--n-shared-experts 2", "--moe-shared-expert-intermediate-size 24 contradicts"),
        ("--moe-router-load-balancing-type sinkhorn", "balancing-type sinkhorn contradicts"),
        ("--num-experts 4", "--num-experts 4 contradicts"),
        ("--mtp-num-layers 1", "--mtp-num-layers 1 contradicts"),
    ],
)
def test_flags_that_contradict_the_weights(monkeypatch, flags, message):
    with pytest.raises(AdapterError, match=message):
        adopted(monkeypatch, "kimi", flags)


def test_routing_and_yarn_flags_win_and_are_named(monkeypatch, capsys):
    flags = "--num-layers 1 --moe-router-topk 2 --rope-scaling-type yarn --rope-scaling-factor 8"
    args = adopted(monkeypatch, "kimi", flags)
    assert (args.moe_layer_freq, args.moe_router_topk, args.moe_router_dtype) == ([0], 2, "fp32")
    said = capsys.readouterr().out
    assert "--rotary-scaling-factor 8.0 overrides" in said
    assert "--moe-router-topk 2 overrides" in said


@pytest.mark.parametrize("kind", moe_models.KINDS)
def test_settings_alone_choose_the_family(kind):
    config = json.loads((trained(kind)[0] / "config.json").read_text())
    family, settings = read_config(config)
    chosen, entries = write_config(describe(settings), {})
    assert (chosen, read_config(entries)[1]) == (family, settings)


def test_mindspeeds_saved_arguments_describe_the_same_model():
    settings = read_config(DEEPSEEK)[1]
    theirs = {
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "moe_shared_expert_intermediate_size": None,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "moe_router_topk_scaling_factor": None,
        "routed_scaling_factor": 2.5,
        "rotary_scaling_factor": 1.0,
        "rope_scaling_type": "yarn",
        "rope_scaling_factor": 40,
        "rope_scaling_mscale": 1.0,
        "rope_scaling_mscale_all_dim": 1.0,
        "mscale_all_dim": 0.0,
    }
    assert read_config(write_config(describe(settings | theirs, {}), {})[1])[1] == settings
    with pytest.raises(AdapterError, match="cannot have: --moe-shared-expert-gate"):
        write_config(describe(settings | {"moe_shared_expert_gate": True}, {}), {})


def test_kimis_own_tokenizer_files_are_used_and_its_model_code_is_not(tmp_path, tokenizer):
    torch.manual_seed(0)
    source = moe_models.save(moe_models.build("kimi", vocab_size=520), "kimi", tmp_path / "source")
    shutil.copytree(tokenizer, source, dirs_exist_ok=True)
    (source / "tiktoken.model").write_text("IQ== 0\n")
    for name in ("configuration_deepseek.py", "modeling_deepseek.py"):
        (source / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    ours = our_losses(1, "--hf-model", source, FROZEN_BIAS, saving(tmp_path / "ckpt"))
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_close(ours, their_losses(tmp_path / "out"))
    assert {"tiktoken.model", "tokenizer.json"} <= {x.name for x in (tmp_path / "out").iterdir()}
    assert not (tmp_path / "ran").exists()
