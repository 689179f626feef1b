"""`import-hf` and `export-hf`: what they keep, and what they refuse."""

import json
import os
import shutil
import signal

import pytest
import torch
from transformers import AutoTokenizer

from mindspeed_adapter.hf import stored
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.patching import wrap
from tests.checkpoints.npu_pickles import as_torch_npu
from tests.hf.models import (
    LLAMA3,
    assert_identical,
    command,
    edit_config,
    edit_tensors,
    save_model,
    tensors,
    their_losses,
)
from tests.hf.rank_files import save_rank_files
from tests.support.ranks import RankFailed, run_ranks

UP = "model.layers.2.mlp.up_proj.weight"


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert command(*arguments) == 1
        return capsys.readouterr().err.split("error: ", 1)[1]

    return run


def round_trip(source, *options):
    assert command("import-hf", source, source.parent / "ckpt") == 0
    assert command("export-hf", source.parent / "ckpt", source.parent / "out", *options) == 0
    return source.parent / "out"


def test_mixed_dtypes_and_a_repeated_tied_tensor_come_back(tmp_path):
    source = save_model(tmp_path / "source", "llama3", torch.float16)
    own = tensors(source)
    mixed = {UP: torch.randn(own[UP].shape), "model.norm.weight": torch.randn(32).bfloat16()}
    edit_tensors(source, mixed | {"lm_head.weight": own["model.embed_tokens.weight"]})
    assert_identical(tensors(round_trip(source)), tensors(source))


def test_a_tied_tensor_may_go_by_either_name_but_not_differ(tmp_path, refusal):
    source = save_model(tmp_path / "source", "llama3")
    own = tensors(source)
    table = own["model.embed_tokens.weight"]
    edit_tensors(source, {"lm_head.weight": table + 1})
    assert "lm_head.weight differs" in refusal("import-hf", source, tmp_path / "ckpt")
    edit_tensors(source, {"lm_head.weight": table, "model.embed_tokens.weight": None})
    assert_identical(tensors(round_trip(source)), own)


def test_sharded_bin_weights_with_old_buffers_and_a_bom(source):
    own = tensors(source)
    held = own | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    places = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(held)}
    for file in set(places.values()):
        torch.save({name: held[name] for name in held if places[name] == file}, source / file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (source / "model.safetensors").unlink()
    (source / "config.json").write_text((source / "config.json").read_text(), "utf-8-sig")
    assert_identical(tensors(round_trip(source)), own)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_objects_are_never_unpickled(source, tmp_path, refusal):
    (source / "model.safetensors").unlink()
    torch.save({UP: MakesFolder(tmp_path / "ran")}, source / "pytorch_model.bin")
    assert "holds more than tensors" in refusal("import-hf", source, tmp_path / "ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_bin_file_of_torch_npu_is_read(source):
    weights = {name: x.clone() for name, x in tensors(source).items()}
    (source / "model.safetensors").unlink()
    with as_torch_npu():
        torch.save(weights, source / "pytorch_model.bin")
    model = Source(str(source))
    model.open(describe(model.options))
    assert torch.equal(model.read(UP, (slice(None),)), weights[UP])


def test_both_spellings_of_rope_give_the_same_settings(published, tmp_path):
    newer = published("llama3")
    assert "rope_parameters" in (newer / "config.json").read_text()
    shutil.copy(newer / "config.json", tmp_path)
    edit_config(tmp_path, drop=["rope_parameters"], rope_theta=50.0, rope_scaling=LLAMA3)
    assert Source(str(tmp_path)).options == Source(str(newer)).options


@pytest.mark.parametrize(
    ("entries", "named"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "proportional"}}, "RoPE type 'proportional'"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 9.0}}, "spiral"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"attention_bias": True}, "mlp_bias"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"attention_dropout": float("nan")}, "attention_dropout cannot be nan"),
        ({"num_hidden_layers": 3}, "model.layers.3."),
    ],
)
def test_an_unsupported_config_is_named(source, tmp_path, refusal, entries, named):
    edit_config(source, **entries)
    assert named in refusal("import-hf", source, tmp_path / "ckpt")
    assert not (tmp_path / "ckpt").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({"model.stray": torch.ones(1)}, "has the tensor model.stray"),
        ({UP: torch.ones(32, 40)}, f"{UP} has the shape [32, 40], and config.json gives [40, 32]"),
        ({UP: torch.ones(40, 32, dtype=torch.int8)}, f"{UP} is I8"),
    ],
)
def test_a_bad_tensor_is_named(source, tmp_path, refusal, changes, message):
    edit_tensors(source, changes)
    assert message in refusal("import-hf", source, tmp_path / "ckpt")


def test_bad_paths_and_files_are_named(source, tmp_path, refusal):
    target = tmp_path / "ckpt"
    assert "does not exist" in refusal("import-hf", tmp_path / "typo", target)
    assert "is a file" in refusal("import-hf", source / "config.json", target)
    assert "no config.json" in refusal("import-hf", tmp_path, target)
    assert "within the source" in refusal("import-hf", source, source / "ckpt")
    assert "no whole" in refusal("export-hf", source, target)
    os.truncate(source / "model.safetensors", 9000)
    assert "model.safetensors cannot be read" in refusal("import-hf", source, target)
    (source / "model.safetensors").unlink()
    assert "has no weights" in refusal("import-hf", source, target)
    (source / "config.json").write_text("{")
    assert "config.json cannot be read" in refusal("import-hf", source, target)


def test_the_tokenizer_and_generation_config_outlive_the_source(source, tokenizer, tmp_path):
    shutil.copytree(tokenizer, source, dirs_exist_ok=True)
    (source / "generation_config.json").write_text('{"top_k": 7}')
    assert command("import-hf", source, tmp_path / "ckpt") == 0
    shutil.rmtree(source)
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out", "--dtype bfloat16") == 0
    exported, own = (AutoTokenizer.from_pretrained(p) for p in (tmp_path / "out", tokenizer))
    assert exported.encode("def f(x):") == own.encode("def f(x):")
    assert (tmp_path / "out/generation_config.json").read_text() == '{"top_k": 7}'
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    assert {x.dtype for x in tensors(tmp_path / "out").values()} == {torch.bfloat16}


def test_nothing_is_overwritten_and_nothing_overflows(source, tmp_path, refusal):
    edit_tensors(source, {UP: torch.full((40, 32), 1e6)})
    out = round_trip(source)
    assert "is not empty" in refusal("import-hf", source, tmp_path / "ckpt")
    assert "is not empty" in refusal("export-hf", tmp_path / "ckpt", out, "--dtype bfloat16")
    assert_identical(tensors(out), tensors(source))
    message = refusal("export-hf", tmp_path / "ckpt", tmp_path / "half", "--dtype float16")
    assert f"{UP} is too large" in message
    assert not any((tmp_path / "half").iterdir())


def killed_at(target, *arguments):
    @wrap(target, reason="A power cut.")
    def die(original, *args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    command(*arguments)


def test_an_interrupted_command_leaves_no_model_and_can_be_repeated(source, tmp_path, refusal):
    ckpt, out = tmp_path / "ckpt", tmp_path / "out"
    with pytest.raises(RankFailed):
        run_ranks(1, killed_at, "mindspeed_adapter.hf.files:write_json", "import-hf", source, ckpt)
    assert any(ckpt.rglob("*.distcp"))
    assert "no whole" in refusal("export-hf", ckpt, out)
    assert command("import-hf", source, ckpt) == 0

    with pytest.raises(RankFailed):
        run_ranks(1, killed_at, "mindspeed_adapter.hf.tokenizer:write", "export-hf", ckpt, out)
    assert any(out.rglob("*.safetensors")) and not (out / "config.json").exists()
    assert command("export-hf", ckpt, out) == 0
    assert sorted(os.listdir(out)) == sorted(os.listdir(source))


def test_a_truncated_checkpoint_is_named(source, tmp_path, refusal):
    assert command("import-hf", source, tmp_path / "ckpt") == 0
    largest = max((tmp_path / "ckpt").rglob("*.distcp"), key=lambda path: path.stat().st_size)
    os.truncate(largest, 100)
    assert f"{largest} is truncated" in refusal("export-hf", tmp_path / "ckpt", tmp_path / "out")


def test_mindspeeds_own_checkpoints_export(published, tmp_path):
    source = published("llama3")
    scaling = {
        "rope_scaling_type": "llama3",
        "rope_scaling_factor": 5.0,
        "low_freq_factor": 1.5,
        "high_freq_factor": 6.0,
        "original_max_position_embeddings": 48.0,
    }
    save_rank_files(source, tmp_path / "ckpt", 2, 2, **scaling)
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    assert_identical(tensors(tmp_path / "out"), tensors(source))
    assert torch.equal(their_losses(tmp_path / "out"), their_losses(source))


def test_a_named_model_supplies_what_the_checkpoint_lacks(source, tmp_path, refusal):
    ckpt = save_rank_files(source, tmp_path / "ckpt", 1, 2, rotary_base=None)
    assert "does not record rotary_base" in refusal("export-hf", ckpt, tmp_path / "out")
    assert command("export-hf", ckpt, tmp_path / "out", "--hf-model", source) == 0
    assert torch.equal(their_losses(tmp_path / "out"), their_losses(source))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"normalization": "LayerNorm"}, "cannot have: --normalization LayerNorm"),
        ({"apply_layernorm_1p": True}, "cannot have: --apply-layernorm-1p"),
        ({"no_rope_freq": 2}, "cannot have: --no-rope-freq 2"),
        ({"window_size": (3, 1)}, "cannot have: --window-size (3, 1)"),
        ({"scale_emb": 12}, "--scale-emb 12"),
        ({"num_layers": 5}, "decoder.layers.4.mlp.linear_fc2.weight is missing"),
        ({"num_layers": 3}, "tensor decoder.layers.3.mlp.linear_fc2.weight has no place"),
        ({"ffn_hidden_size": 20}, "linear_fc1.weight has the shape [80, 32]"),
        ({"pipeline_model_parallel_size": 4}, "mp_rank_00_002/model_optim_rng.pt is missing"),
    ],
)
def test_what_cannot_be_exported_is_named(source, tmp_path, refusal, arguments, message):
    ckpt = save_rank_files(source, tmp_path / "ckpt", 2, 2, **arguments)
    assert message in refusal("export-hf", ckpt, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_files_are_reopened_without_harm(source, tmp_path, monkeypatch):
    monkeypatch.setattr("mindspeed_adapter.hf.files.MAPPED_BYTES", 5000)
    ckpt = save_rank_files(source, tmp_path / "ranks", 2, 2)
    assert isinstance(stored.open_checkpoint(ckpt), stored.PerRank)
    assert command("export-hf", ckpt, tmp_path / "first") == 0
    assert_identical(tensors(round_trip(tmp_path / "first")), tensors(source))


def test_a_model_that_ends_on_the_first_stage_is_refused(source, tmp_path, refusal):
    first, last = sorted(save_rank_files(source, tmp_path / "ckpt", 1, 2).glob("*/mp_rank_*"))
    states = [torch.load(rank / "model_optim_rng.pt", weights_only=False) for rank in (first, last)]
    name = "decoder.final_layernorm.weight"
    states[0]["model"][name] = states[1]["model"].pop(name)
    for rank, state in zip((first, last), states, strict=True):
        torch.save(state, rank / "model_optim_rng.pt")
    assert "dualpipev" in refusal("export-hf", tmp_path / "ckpt", tmp_path / "out")


def test_a_neighbouring_folder_is_not_taken_for_the_source(source, tmp_path):
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "huggingface/generation_config.json").write_text('{"top_k": 4321}')
    ckpt = save_rank_files(source, tmp_path / "ckpt", 1, 2)
    assert command("export-hf", ckpt, tmp_path / "out") == 0
    assert not any("4321" in path.read_text() for path in tmp_path.glob("out/gen*.json"))
