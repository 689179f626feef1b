"""`--hf-model` and MindSpeed's spelling of it, as a user launches them."""

import json
import os
import shutil
import sys
from argparse import Namespace

import pytest
import torch
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.models.describe import describe
from tests.hf.models import (
    NO_TEXT,
    RUN,
    assert_close,
    command,
    edit_tensors,
    our_losses,
    saving,
    tensors,
    their_losses,
)
from tests.support.ranks import RankFailed
from tests.support.training import losses, pretrain, words

LEARN = f"{RUN} --mock-data --lr 1e-2 --train-iters 4"
LORA = "--lora-target-modules linear_qkv"


@pytest.fixture
def parse(monkeypatch):
    from megatron.training import arguments

    def run(*flags, **from_python):
        monkeypatch.setattr(sys, "argv", ["train", *words(RUN, "--mock-data", *flags)])
        args = arguments.parse_args()
        vars(args).update(from_python)
        return arguments.validate_args(args)

    return run


def test_a_typed_flag_wins_even_where_it_is_the_default(parse, source, capsys):
    args = parse("--hf-model", source, NO_TEXT)
    assert (args.rotary_base, args.layernorm_epsilon) == (50, 1e-3)
    assert (args.hidden_dropout, args.attention_dropout, args.padded_vocab_size) == (0, 0, 520)
    typed = "--rotary-base 10000 --norm-epsilon=1e-5 --hidden-dropout 0.1"
    args = parse("--hf-model", source, NO_TEXT, typed, "--make-vocab-size-divisible-by 128")
    assert (args.rotary_base, args.layernorm_epsilon) == (10000, 1e-5)
    assert (args.hidden_dropout, args.padded_vocab_size) == (0.1, 640)
    assert "--rotary-base 10000 overrides" in capsys.readouterr().out


def test_python_may_name_the_model(parse, source):
    args = parse(NO_TEXT, hf_model=str(source), num_layers=2)
    assert (args.num_layers, args.hidden_size, args.rotary_base) == (2, 32, 50)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-size 64", "--hidden-size 64 contradicts"),
        ("--num-attention-heads 2 --kv-channels 16", "--num-attention-heads 2 contradicts"),
        ("--normalization LayerNorm", "--normalization LayerNorm contradicts"),
        ("--apply-layernorm-1p", "--apply-layernorm-1p contradicts"),
        ("--add-qkv-bias", "--add-qkv-bias contradicts"),
        ("--num-layers 5", "--num-layers 5 contradicts"),
        ("--padded-vocab-size 512", "--padded-vocab-size 512 contradicts"),
        ("--untie-embeddings-and-output-weights", "--untie.*lm_head.weight is missing"),
        ("--model-type-hf qwen3", "--model-type-hf qwen3 contradicts"),
        ("--load-main-params-from-ckpt --no-load-optim", "needs a checkpoint"),
        ("--enable-mg2hf-convert", "needs a --save folder"),
        ("--tokenizer-type PretrainedFromHF", "has no tokenizer files"),
    ],
)
def test_a_flag_that_contradicts_the_model_is_named(parse, published, flags, message):
    with pytest.raises(AdapterError, match=message):
        parse("--hf-model", published("llama3"), NO_TEXT, flags)


def test_a_resume_needs_no_shards_of_the_source(parse, source, tmp_path):
    assert command("import-hf", source, tmp_path / "ckpt") == 0
    (source / "model.safetensors").unlink()
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.safetensors"}}')
    assert parse("--hf-model", source, NO_TEXT, "--load", tmp_path / "ckpt").hidden_size == 32
    with pytest.raises(AdapterError, match=r"a\.safetensors cannot be read"):
        parse("--hf-model", source, NO_TEXT)


def test_misplaced_folders_are_refused(parse, source, tmp_path):
    convert = ["--enable-hf2mg-convert", "--load", source]
    with pytest.raises(AdapterError, match="within the source"):
        parse(convert, NO_TEXT, "--mg-save-dir", source / "cache")
    with pytest.raises(AdapterError, match="from --load"):
        parse(convert, NO_TEXT, "--hf-model", source)
    (tmp_path / "ckpt/.partial").mkdir(parents=True)
    with pytest.raises(AdapterError, match="unfinished conversion"):
        parse("--hf-model", source, NO_TEXT, "--load", tmp_path / "ckpt")
    assert command("import-hf", source, tmp_path / "ckpt") == 0
    with pytest.raises(AdapterError, match="Megatron checkpoint already"):
        parse("--enable-hf2mg-convert --load", tmp_path / "ckpt", NO_TEXT)


@pytest.mark.releases
def test_the_same_command_resumes_and_the_export_has_learned(source, tokenizer, tmp_path):
    shutil.copytree(tokenizer, source, dirs_exist_ok=True)
    (source / "config.json").write_text((source / "config.json").read_text(), "utf-8-sig")
    whole = losses(pretrain(1, LEARN, "--hf-model", source))
    ckpt = tmp_path / "ckpt"
    same = words(LEARN, "--finetune --exit-interval 2 --hf-model", source, "--load", ckpt)
    same += ["--exit-on-missing-checkpoint", "--use-checkpoint-args"]
    first = losses(pretrain(1, same, saving(ckpt)))
    before = tensors(source)["model.norm.weight"].clone()
    (source / "model.safetensors").unlink()
    second = losses(pretrain(1, same, saving(ckpt)))
    assert list(second) == [3, 4] and (first[1], second[3]) == (whole[1], whole[3])

    assert command("export-hf", ckpt, tmp_path / "out") == 0
    assert not torch.equal(tensors(tmp_path / "out")["model.norm.weight"], before)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "out")) == 512


def test_lora_starts_and_resumes_where_a_checkpoint_is_required(source, tmp_path):
    same = words(LEARN, NO_TEXT, LORA, "--exit-on-missing-checkpoint --exit-interval 2")
    same += words("--lora-ckpt-filter --hf-model", source, "--load", tmp_path / "c")
    launches = [losses(pretrain(1, same, saving(tmp_path / "c"))) for _ in range(2)]
    assert list(map(list, launches)) == [[1, 2], [3, 4]]


def test_a_sentencepiece_tokenizer_is_exported(source, data_flags, corpus, tmp_path):
    pretrain(1, RUN, "--hf-model", source, data_flags, saving(tmp_path / "ckpt"))
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "out") == 0
    own = SentencePieceProcessor(model_file=str(corpus / "tokenizer.model"))
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode("for x in y:", add_special_tokens=False) == own.encode("for x in y:")


def test_an_invented_or_oversized_tokenizer_is_refused(published, tokenizer, tmp_path):
    source = published("qwen2")
    with pytest.raises(RankFailed, match="has no vocabulary"):
        pretrain(1, LEARN, "--hf-model", source, "--tokenizer-name-or-path", source)
    with pytest.raises(RankFailed, match="has 600 tokens"):
        pretrain(
            1, LEARN, "--hf-model", source, NO_TEXT, "--vocab-size 600 --padded-vocab-size 520"
        )


def test_a_fault_that_one_rank_reads_ends_all(published, tmp_path):
    source = shutil.copytree(published("llama3"), tmp_path / "source")
    head = tensors(source)["model.embed_tokens.weight"].clone()
    head[-1] += 1
    edit_tensors(source, {"lm_head.weight": head})
    with pytest.raises(RankFailed, match=r"rank 1: .*lm_head\.weight differs"):
        pretrain(2, LEARN, "--hf-model", source, NO_TEXT, "--tensor-model-parallel-size 2")


def test_a_rank_reads_only_its_own_box(source):
    model = Source(str(source))
    weights = model.open(describe(model.options))
    qkv = next(weight for weight in weights if weight.name.endswith("linear_qkv.weight"))
    sizes = []

    def read(name, box):
        sizes.append((piece := model.read(name, box)).numel())
        return piece

    qkv.fill(torch.empty(24, 32), (24, 0), read)
    assert sum(sizes) == 24 * 32


def test_mindspeeds_spelling_with_fewer_layers(source, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in (source, *source.iterdir())}
    flags = words("--enable-hf2mg-convert --model-type-hf llama2 --load", source, NO_TEXT)
    flags += words("--num-layers 2 --finetune --no-load-optim --mg-save-dir", tmp_path / "cache")
    flags += ["--exit-on-missing-checkpoint"]
    ours = our_losses(2, flags, "--pipeline-model-parallel-size 2", saving(tmp_path / "c", "torch"))
    assert_close(ours, their_losses(source, num_hidden_layers=2))
    assert before == {path: path.stat().st_mtime_ns for path in (source, *source.iterdir())}
    for name in ("cache", "c"):
        assert command("export-hf", tmp_path / name, tmp_path / f"{name}-out") == 0
        assert_close(ours, their_losses(tmp_path / f"{name}-out"))
    config = json.loads((tmp_path / "c-out/config.json").read_text())
    assert (config["num_hidden_layers"], config["rope_theta"]) == (2, 50)


def test_the_cache_is_reused_only_while_it_matches(parse, source, tmp_path, capsys):
    from mindspeed_adapter.hf.importing import refresh_cache

    cache = tmp_path / "cache"
    args = parse("--enable-hf2mg-convert --load", source, NO_TEXT, "--mg-save-dir", cache)
    assert f"into {cache}" in capsys.readouterr().out

    def refresh(**changes):
        return refresh_cache(Source(str(source)), cache, Namespace(**vars(args) | changes))

    assert "is reused" in refresh()
    stat = (source / "model.safetensors").stat()
    edit_tensors(source, {"model.norm.weight": torch.full((32,), 3.0)})
    os.utime(source / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert refresh().startswith("converted")
    assert command("export-hf", cache, tmp_path / "out") == 0
    assert tensors(tmp_path / "out")["model.norm.weight"].eq(3).all()
    next(cache.rglob("*.distcp")).unlink()
    assert refresh().startswith("converted")
    assert refresh(num_layers=2).startswith("converted")
    (cache / "iter_0000009").mkdir()
    assert "holds other files" in refresh()
    assert (cache / "iter_0000009").exists()


def test_a_wrong_load_is_not_passed_over_for_the_model(source, tokenizer, tmp_path):
    shutil.copytree(tokenizer, source, dirs_exist_ok=True)
    typo = ["--load", tmp_path / "typo"]
    required = [*typo, "--exit-on-missing-checkpoint"]
    for flags in (["--load", source], ["--finetune", *typo], required, words(required, LORA)):
        with pytest.raises(RankFailed, match="There is no checkpoint in"):
            pretrain(1, LEARN, "--hf-model", source, flags)
