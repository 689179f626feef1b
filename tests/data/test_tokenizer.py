import argparse
import json
import shutil
import subprocess
import sys
from argparse import ArgumentParser, Namespace

import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer

from mindspeed_adapter.cli import preprocess
from mindspeed_adapter.cli.preprocess import add_arguments
from mindspeed_adapter.data.tokenizer import load_tokenizer, translate_tokenizer_flags
from mindspeed_adapter.errors import AdapterError
from tests.support.tokenizers import sample_text

TEXTS = ["The  for statement\n  loops. ", "昇腾 ☯ 007", "a </s> b"]


def flags(kind, model=None, name=None, **others):
    return Namespace(
        tokenizer_type=kind, tokenizer_model=model, tokenizer_name_or_path=name, **others
    )


def load(*argv):
    parser = ArgumentParser()
    add_arguments(parser)
    return load_tokenizer(parser.parse_args(["--input=", "--output-prefix=", *map(str, argv)]))


def edited(hf_folder, tmp_path, **settings):
    folder = shutil.copytree(hf_folder, tmp_path / "edited")
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.mark.parametrize("kind", ["PretrainedFromHF", "HuggingFaceTokenizer", None])
@pytest.mark.parametrize("inner", [None, "tokenizer.model"])
def test_translation_is_idempotent(hf_folder, kind, inner):
    name = f"{hf_folder}/"
    args = flags(kind, inner and name + inner, name, tokenizer_not_use_fast=True)
    for _ in range(2):
        translate_tokenizer_flags(args)
        assert (args.tokenizer_type, args.tokenizer_model) == ("HuggingFaceTokenizer", name)
        assert args.tokenizer_hf_no_use_fast


@pytest.mark.parametrize("kind", ["NullTokenizer", "GPT2BPETokenizer", None])
def test_other_types_pass_through(kind):
    args = flags(kind)
    translate_tokenizer_flags(args)
    assert args == flags(kind)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (flags("PretrainedFromHF"), "needs --tokenizer-name-or-path"),
        (flags("PretrainedFromHF", name="./absent"), "does not exist"),
        (flags("PretrainedFromHF", name=__file__), "is a file"),
        (flags("PretrainedFromHF", "./one", "./other"), "different tokenizers"),
        (flags("Llama2Tokenizer"), "--tokenizer-model"),
        (flags("GPTSentencePieceTokenizer", "absent.model"), "absent.model is not a file"),
        (flags("Llama2Tokenizer", name="."), "does not read --tokenizer-name-or-path"),
    ],
)
def test_bad_paths_are_named(args, message):
    with pytest.raises(AdapterError, match=message):
        translate_tokenizer_flags(args)


def test_hugging_face_matches_transformers(hf_folder, encode):
    tokenizer = load("--tokenizer-name-or-path", hf_folder, "--tokenizer-not-use-fast")
    bare = load("--tokenizer-model", hf_folder, "--tokenizer-hf-no-include-special-tokens")
    assert (tokenizer.vocab_size, tokenizer.bos, tokenizer.eod) == (512, 0, 1)
    for text in TEXTS:
        assert tokenizer.tokenize(text) == encode(text) == [0, *bare.tokenize(text)]


@pytest.mark.parametrize("kind", ["Llama2Tokenizer", "GPTSentencePieceTokenizer"])
def test_sentencepiece_matches_the_library(preprocess, written, sentencepiece_file, kind):
    argv = ["--tokenizer-type", kind, "--tokenizer-model", sentencepiece_file]
    model = sentencepiece.SentencePieceProcessor(str(sentencepiece_file))
    assert load(*argv).vocab_size == model.vocab_size()
    assert preprocess(TEXTS, "--append-eod", tokenizer=argv) == 0
    assert written() == model.encode(TEXTS, add_bos=False, add_eos=True)


def test_an_unusable_model_file_is_named():
    with pytest.raises(AdapterError, match=r"cannot load Llama2Tokenizer from .*test_tokenizer"):
        load("--tokenizer-type", "Llama2Tokenizer", "--tokenizer-model", __file__)


def test_a_folder_with_only_a_sentencepiece_file_loads(sentencepiece_file, tmp_path):
    shutil.copy(sentencepiece_file, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tokenizer = load("--tokenizer-name-or-path", tmp_path)
    model = sentencepiece.SentencePieceProcessor(str(sentencepiece_file))
    assert tokenizer.tokenize("The for statement") == model.encode("The for statement")
    assert (tokenizer.vocab_size, tokenizer.eod) == (512, 2)


def test_a_folder_with_no_vocabulary_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(AdapterError, match="no vocabulary"):
        load("--tokenizer-name-or-path", tmp_path)


def test_a_config_beside_it_may_have_a_bom_and_an_infinity(hf_folder, tmp_path):
    folder = edited(hf_folder, tmp_path)
    config = {"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")
    found, plain = (load("--tokenizer-name-or-path", x) for x in (folder, hf_folder))
    assert found.tokenize("The for statement") == plain.tokenize("The for statement")


def test_append_eod_needs_an_end_token(preprocess, hf_folder, tmp_path, capsys):
    tokenizer = ["--tokenizer-name-or-path", edited(hf_folder, tmp_path, eos_token=None)]
    assert preprocess(TEXTS, "--append-eod", tokenizer=tokenizer) == 1
    assert "has none" in capsys.readouterr().err


def test_shipped_code_runs_only_when_trusted(hf_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder = edited(hf_folder, tmp_path, auto_map={"AutoTokenizer": [None, "own.OwnTokenizer"]})
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnTokenizer(PreTrainedTokenizerFast): pass\n"
    )
    with pytest.raises(AdapterError, match="--trust-remote-code"):
        load("--tokenizer-name-or-path", folder)
    assert not (tmp_path / "ran").exists()
    assert load("--tokenizer-name-or-path", folder, "--trust-remote-code").vocab_size == 512
    assert (tmp_path / "ran").exists()


def test_importing_is_cheap():
    code = "import sys, mindspeed_adapter.data.tokenizer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "megatron", "transformers"} & set(modules)


def test_gpt2s_kind_reads_the_given_files_and_asks_no_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(sample_text(), 300, special_tokens=["<|endoftext|>"])
    vocab, merges = bpe.save_model(str(tmp_path))
    parser = argparse.ArgumentParser()
    preprocess.add_arguments(parser)
    given = "--input a --output-prefix b --tokenizer-type GPT2BPETokenizer --vocab-file"
    tokenizer = load_tokenizer(parser.parse_args([*given.split(), vocab, "--merge-file", merges]))
    text = sample_text()[0]
    assert (tokenizer.tokenize(text), tokenizer.eod) == (bpe.encode(text).ids, 0)
