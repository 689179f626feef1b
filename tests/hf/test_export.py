"""The export is the model that was trained, as its users load it."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.hf import stored
from mindspeed_adapter.hf.prompting import follow_training
from tests.hf import moe_models
from tests.hf.models import (
    NO_TEXT,
    RUN,
    assert_close,
    command,
    edit_config,
    edit_tensors,
    our_losses,
    save_model,
    saving,
    tensors,
    their_losses,
)
from tests.support.layouts import PP2, TP2
from tests.support.ranks import RankFailed
from tests.support.training import pretrain, words
from tests.tuning.data import chat_model, write

LORA = "--lora-target-modules linear_qkv --lora-r 2 --lr 1e-4"


def entries(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_tuned_base_model_is_prompted_and_stops_as_it_was_trained(tmp_path):
    (source := tmp_path / "base").mkdir()
    (chat_model(source) / "chat_template.jinja").unlink()
    rows = write(tmp_path / "a.jsonl", [{"instruction": "Hue?", "output": "Teal."}])
    prepare = words("--output-prefix", tmp_path / "P", "--tokenizer-name-or-path", source)
    assert (
        command("preprocess --prompt-type qwen3 --enable-thinking false --input", rows, prepare)
        == 0
    )
    flags = (
        "--stage sft --split 1,0,0 --seq-length 48 --global-batch-size 1 --train-iters 40 --lr 0.02"
    )
    pretrain(
        1, RUN, flags, "--hf-model", source, "--data-path", tmp_path / "P", saving(tmp_path / "ck")
    )
    out = tmp_path / "out"
    assert command("export-hf", tmp_path / "ck", out) == 0

    tokenizer, question = AutoTokenizer.from_pretrained(out), [{"role": "user", "content": "Hue?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    written = AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(written[0]).endswith(
        "assistant\n<think>\n\n</think>\n\nTeal.<|im_end|>"
    )
    assert entries(out)["eos_token_id"] == [written[0, -1], entries(source)["eos_token_id"]]


def test_an_older_checkpoints_end_token_comes_from_its_template(tmp_path):
    arguments, config = {"is_instruction_dataset": True, "prompt_type": "llama3"}, {}
    follow_training(chat_model(tmp_path), arguments, config)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.decode(config["eos_token_id"][0]) == "<|eot_id|>"
    assert tokenizer.chat_template == PROMPT_TYPES["llama3"]


def test_engines_that_read_the_tokenizers_file_get_the_ids_of_training(tokenizer, tmp_path):
    """As SmolLM2's, this one has a rule that transformers' class for it leaves out."""
    path = str(shutil.copytree(tokenizer, tmp_path / "t") / "tokenizer.json")
    rules = Tokenizer.from_file(path)
    rules.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), rules.pre_tokenizer]
    )
    rules.save(path)
    (tmp_path / "t/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    trained = AutoTokenizer.from_pretrained(tmp_path / "t").encode(
        text := "a   12", add_special_tokens=False
    )
    assert Tokenizer.from_file(path).encode(text, add_special_tokens=False).ids != trained
    follow_training(tmp_path / "t", {}, {})
    assert Tokenizer.from_file(path).encode(text, add_special_tokens=False).ids == trained
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "t").encode(text, add_special_tokens=False)
        == trained
    )


@pytest.mark.parametrize("flags", ["--lr 1e-5", f"{LORA} --bf16"])
def test_a_small_update_survives_and_so_does_the_context_length(tmp_path, flags):
    source = save_model(tmp_path / "source", dtype=torch.bfloat16)
    flags = words(flags, NO_TEXT, "--max-position-embeddings 32")
    our_losses(1, "--hf-model", source, flags, saving(tmp_path / "ck"))
    out = tmp_path / "out"
    assert command("export-hf", tmp_path / "ck", out) == 0
    name = "model.layers.0.self_attn.v_proj.weight"
    assert (tensors(out)[name] != tensors(source)[name]).float().mean() > 0.99
    assert (entries(out)["dtype"], entries(out)["max_position_embeddings"]) == ("float32", 64)


def test_a_base_is_known_by_its_content(source, tmp_path, capsys):
    flags = words(
        LORA, NO_TEXT, "--lora-ckpt-filter --load", tmp_path / "ck", saving(tmp_path / "ck")
    )
    our_losses(2, "--hf-model", source, TP2, flags, "--make-vocab-size-divisible-by 128")
    moved = shutil.copytree(source, tmp_path / "moved")
    name = "model.layers.3.mlp.up_proj.weight"
    edit_tensors(source, {name: tensors(source)[name].roll(1, 1)})
    assert command("export-hf", tmp_path / "ck", tmp_path / "out") == 1
    assert "trained over other weights" in capsys.readouterr().err
    flags += words("--train-iters 2 --override-opt_param-scheduler")
    with pytest.raises(RankFailed, match="trained over other weights"):
        our_losses(1, "--hf-model", source, flags)
    assert command("export-hf", tmp_path / "ck", tmp_path / "out", "--hf-model", moved) == 0
    our_losses(2, "--hf-model", moved, PP2, flags)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    "more",
    [
        {"attention_factor": 1.3, "truncate": False, "beta_fast": 4},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"mscale": 1.5, "mscale_all_dim": 0.5}, marks=pytest.mark.slow),
    ],
)
def test_yarn_goes_in_and_out(tmp_path, more):
    source = save_model(tmp_path / "source", "qwen3", rope_scaling=YARN | more)
    flags = words("--hf-model", source, NO_TEXT, "--rotary-base 60", saving(tmp_path / "ck"))
    ours = our_losses(1, flags)
    assert command("export-hf", tmp_path / "ck", tmp_path / "out") == 0
    assert_close(ours, their_losses(tmp_path / "out"))
    edit_config(source, rope_parameters=entries(source)["rope_parameters"] | {"rope_theta": 60.0})
    assert_close(ours, their_losses(source))


def test_latent_norms_have_transformers_epsilon_and_engines_their_entries(tmp_path):
    kind = "deepseek, uncompressed queries"
    source = moe_models.save(moe_models.build(kind, rms_norm_eps=1e-2), kind, tmp_path / "m")
    tokens = torch.randint(moe_models.VOCAB, (4, 25), generator=torch.Generator().manual_seed(0))
    flags = words("--hf-model", source, NO_TEXT, moe_models.FROZEN_BIAS, saving(tmp_path / "ck"))
    assert_close(our_losses(1, flags, tokens=tokens), their_losses(source, tokens))
    assert command("export-hf", tmp_path / "ck", tmp_path / "out") == 0
    read = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    assert read.items() <= entries(tmp_path / "out").items() and not read.keys() & entries(source)


def test_each_chunk_is_looked_at_once(tmp_path, monkeypatch):
    source = moe_models.save(moe_models.build("mixtral"), "mixtral", tmp_path / "m")
    assert command("import-hf", source, tmp_path / "ck") == 0
    scanned, plan = [], stored.create_read_items_for_chunk_list

    def counted(key, entry, wanted):
        scanned.append(len(entry.chunks))
        return plan(key, entry, wanted)

    monkeypatch.setattr(stored, "create_read_items_for_chunk_list", counted)
    assert command("export-hf", tmp_path / "ck", tmp_path / "out") == 0
    assert set(scanned) == {1} and len(scanned) > 2 * moe_models.LAYERS * moe_models.EXPERTS
