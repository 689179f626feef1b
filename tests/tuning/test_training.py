"""`posttrain_gpt` from raw files: the objective, padding, packing, and the recipe."""

import functools
import json
import re

import numpy
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_adapter.data.instructions import prefixes
from mindspeed_adapter.data.samples import best_fit
from mindspeed_adapter.patching import wrap
from tests.hf.models import command, save_model, tensors
from tests.support.layouts import CP2, INTERLEAVED, PP2, SP2
from tests.support.mamba import random_model
from tests.support.ranks import run_ranks
from tests.support.recipes import each_runner
from tests.support.tokenizers import train_hf_tokenizer
from tests.support.training import ROOT, losses, pretrain, run_launcher, torchrun, try_each, words
from tests.tuning.data import alpaca_rows, prepared, write

MAIN = "mindspeed_adapter.training.gpt:posttrain"
RUN = """
    --seq-length 192 --micro-batch-size 2 --global-batch-size 4 --train-iters 2 --lr 0.01
    --lr-decay-style constant --weight-decay 0 --adam-eps 1e-5 --clip-grad 0 --log-interval 1
    --eval-iters 0 --num-workers 0 --no-one-logger --split 100,0,0 --no-shuffle
"""


@pytest.fixture
def flags(model, alpaca, tmp_path):
    return words(RUN, "--hf-model", model, "--data-path", alpaca, "--output-prefix", tmp_path / "P")


def tune(ranks, *flags):
    return run_ranks(ranks, run_launcher, words(*flags), MAIN).log


def their_curve(model, rows, by_token=True):
    """Two steps in transformers. A row is the samples of one sequence, each run by itself."""
    model = AutoModelForCausalLM.from_pretrained(model)
    optimizer, curve = torch.optim.Adam(model.parameters(), 0.01, eps=1e-5), {}

    def summed(samples):
        total, count = 0, 0
        for ids, labels in (map(torch.tensor, sample) for sample in samples):
            total += F.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
            count += int((labels[1:] != -100).sum())
        return total, count

    for step in (1, 2):
        batches = [summed(rows[at] + rows[at + 1]) for at in (4 * step - 4, 4 * step - 2)]
        curve[step] = (sum(total for total, _ in batches) / sum(n for _, n in batches)).item()
        tokens = sum(count for _, count in batches)
        sum(x / (tokens if by_token else 2 * max(count, 1)) for x, count in batches).backward()
        optimizer.step()
        optimizer.zero_grad()
    return pytest.approx(curve, abs=2e-5)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ""),
        (4, f"--no-pad-to-seq-lengths --pad-to-multiple-of 3 {SP2} {PP2} --log-throughput"),
        (4, f"--no-pad-to-seq-lengths {CP2} {INTERLEAVED} --num-workers 1"),
    ],
)
def test_each_sample_is_a_sequence(flags, model, tmp_path, ranks, layout):
    log = tune(ranks, flags, layout)
    assert log.count("40 samples kept") == 1 and "⟦" in log
    assert losses(log) == their_curve(model, [[sample] for sample in prepared(tmp_path / "P")])


def test_micro_batches_may_weigh_equally(flags, model, tmp_path):
    log = tune(1, flags, "--no-calculate-per-token-loss")
    rows = [[sample] for sample in prepared(tmp_path / "P")]
    assert losses(log) == their_curve(model, rows, by_token=False)
    assert losses(log) != their_curve(model, rows)


def packs(samples):
    lengths = numpy.array([len(ids) for ids, _ in samples])
    rows = [[samples[i] for i in pack] for pack in best_fit(numpy.arange(40), lengths, 192)]
    assert min(map(len, rows[:8])) > 1
    return rows


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, f"--pack {CP2}"),
        (4, f"--neat-pack {CP2} {PP2}"),
        (2, f"--neat-pack --no-pad-to-seq-lengths --pad-to-multiple-of 1 {SP2}"),
    ],
)
def test_packs(flags, model, tmp_path, ranks, layout):
    log, rows = tune(ranks, flags, layout), packs(prepared(tmp_path / "P"))
    if "neat" not in layout:  # One long sample, since each attends to those before it.
        rows = [
            [[functools.reduce(list.__add__, x) for x in zip(*row, strict=True)]] for row in rows
        ]
    assert losses(log) == their_curve(model, rows)


@pytest.mark.releases
@pytest.mark.parametrize(
    "layout", [f"--no-pad-to-seq-lengths --pad-to-multiple-of 3 {PP2}", f"--neat-pack {CP2}"]
)
def test_mamba_carries_no_state_from_padding_or_another_sample(flags, model, tmp_path, layout):
    random_model().save_pretrained(mamba := tmp_path / "mamba")
    AutoTokenizer.from_pretrained(model).save_pretrained(mamba)
    log, samples = tune(2, flags, layout, "--hf-model", mamba), prepared(tmp_path / "P")
    rows = packs(samples) if "--neat-pack" in layout else [[sample] for sample in samples]
    assert losses(log) == their_curve(mamba, rows)


def test_a_batch_runs_on_into_the_next_epoch(flags, model, tmp_path):
    six = write(tmp_path / "six.json", alpaca_rows()[:6])
    log = tune(1, flags, "--padded-samples --data-path", six)
    assert losses(log) == their_curve(model, [[x] for x in prepared(tmp_path / "P")] * 2)


@given(st.lists(st.integers(1, 50), max_size=60))
def test_packing_keeps_every_sample_whole_and_leaves_no_two_halves(lengths):
    lengths = numpy.array(lengths, int)
    packs = best_fit(numpy.arange(len(lengths)), lengths, 50)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    filled = sorted(lengths[pack].sum() for pack in packs)
    assert all(size <= 50 for size in filled) and (len(filled) < 2 or sum(filled[:2]) > 50)


def test_mindspeeds_prepared_packs_and_masked_batches(flags, model, tmp_path):
    """Its packs number their samples in the mask. Here a whole micro-batch has no label."""
    random = functools.partial(numpy.random.RandomState(0).randint, 2, 500)
    rows = [
        [(ids := random(n).tolist(), [-100, -100, *ids[2:]]) for n in (9, 14)] for _ in range(8)
    ]
    rows[:2] = [[(ids, [-100] * len(ids)) for ids, _ in row] for row in rows[:2]]
    builders = [IndexedDatasetBuilder(f"{p}.bin", numpy.int32) for p in prefixes(tmp_path / "M")]
    for first, second in rows:
        columns = [
            first[0] + second[0] + [0],
            first[1] + second[1] + [-100],
            [1] * 9 + [2] * 14 + [0],
        ]
        for builder, column in zip(builders, columns, strict=True):
            builder.add_document(column, [24])
    for builder, prefix in zip(builders, prefixes(tmp_path / "M"), strict=True):
        builder.finalize(f"{prefix}.idx")
    theirs = words("--data-path", tmp_path / "M", "--is-instruction-dataset --seq-length 24")
    assert losses(tune(1, flags, theirs, "--neat-pack")) == their_curve(model, rows)
    log = tune(1, flags, theirs, "--global-batch-size 2 --seq-length 16")
    assert "8 too long" in log and not re.search(r"(loss|norm): nan", log, re.IGNORECASE)


@pytest.mark.releases
def test_held_out_loss_falls_and_a_shuffled_run_resumes(flags, tmp_path):
    flags = [flag for flag in flags if flag != "--no-shuffle"]
    flags += words("--split 80,20,0 --train-iters 12 --eval-interval 6 --eval-iters 2")
    flags += words("--no-pad-to-seq-lengths --save-interval 6 --save", tmp_path / "ckpt")
    log = tune(1, flags)
    assert "the train split has 32 samples" in log
    held_out = [float(x) for x in re.findall(r"validation loss at .*lm loss value: (\S+)", log)]
    assert held_out[-1] < held_out[0] < losses(log)[1]
    again = tune(1, flags, "--ckpt-step 6 --load", tmp_path / "ckpt")
    assert "prepared already" in again
    assert losses(again) == {step: loss for step, loss in losses(log).items() if step > 6}


def test_raw_text_pretrains_as_prepared_text_does(flags, model, corpus, tmp_path):
    flags = [flag for flag in flags if flag != "--no-shuffle"]
    raw = words("--data-path", corpus / "text.jsonl", "--append-eod")
    first = losses(pretrain(1, flags, raw, "--handler-name GeneralPretrainHandler"))
    ahead = words("--output-prefix", tmp_path / "Q", "--append-eod --tokenizer-name-or-path", model)
    assert command("preprocess --input", corpus / "text.jsonl", ahead) == 0
    assert losses(pretrain(1, flags, "--data-path", tmp_path / "Q_text_document")) == first


def test_bad_flags_are_named_before_any_data_is_prepared(flags, corpus, tmp_path):
    causes = {
        "--stage kto": "Only sft and dpo are",
        "--data-path nowhere.json": "nowhere.json is no raw file or folder",
        f"--data-path {corpus}/text.jsonl --pack": "--pack needs instruction data",
        f"--data-path {corpus}/text.jsonl --is-instruction-dataset": "holds plain text",
        "--prompt-type vicuna": "vicuna is not one of llama3",
        "--handler-name MOSSHandler": "MOSSHandler is not supported",
        "--map-keys {prompt:q}": "expected JSON",
        "--lora-fusion": "--lora-fusion would have no effect",
        "--full-validation": "crashes at the first evaluation",
        "--chat-template x": "An export would lose",
        "--calculate-per-token-loss --no-calculate-per-token-loss": "Keep one",
        "--ddp-average-in-collective": "the mean over a step",
        "--eod-mask-loss": "for pretraining text",
    }
    common = words(flags, "--stage sft")
    (outcomes,) = run_ranks(1, try_each, common, list(map(words, causes))).results
    for cause, (_, message) in zip(causes.values(), outcomes, strict=True):
        assert cause in message
    assert not list(tmp_path.iterdir())


def micro_batch_lengths(flags):
    lengths = []

    @wrap("mindspeed_adapter.training.gpt:masked_loss", reason="A probe.")
    def record(original, mask, *args):
        lengths.append(mask.shape[1])
        return original(mask, *args)

    run_launcher(flags, MAIN)
    return lengths


def test_a_micro_batch_is_padded_only_to_its_longest_sample(flags, tmp_path):
    flags += words("--no-pad-to-seq-lengths --pad-to-multiple-of 5")
    (found,) = run_ranks(1, micro_batch_lengths, flags).results
    sizes = [len(ids) for ids, _ in prepared(tmp_path / "P")]
    longest = [max(sizes[at : at + 2]) for at in range(0, 8, 2)]
    assert found == [size + -size % 5 for size in longest] and max(found) < 192


def test_data_prepared_ahead_must_suit_the_run(flags, model, alpaca, tmp_path):
    other = train_hf_tokenizer(tmp_path / "tokenizer")
    ahead = words("--output-prefix", tmp_path / "A", "--tokenizer-name-or-path", model)
    assert command("preprocess --input", alpaca, ahead) == 0
    common = words(flags, "--stage sft --data-path", tmp_path / "A")
    variations = [words("--prompt-type qwen"), words("--tokenizer-name-or-path", other)]
    variations.append(words("--enable-thinking false"))
    ((first, second, third),) = run_ranks(1, try_each, common, variations).results
    assert "with another --prompt-type" in first[1] and "with another tokenizer" in second[1]
    assert "with another --enable-thinking" in third[1]
    assert losses(tune(1, common)) == their_curve(model, [[x] for x in prepared(tmp_path / "A")])


@pytest.mark.slow
def test_two_nodes_each_prepare_their_own_copy(flags, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    for folder in folders:
        folder.mkdir()
    launcher = words("-m mindspeed_adapter.posttrain_gpt", flags, "--no-shared-storage", PP2)
    nodes = torchrun(1, launcher, "--output-prefix cache/P", folders=folders)
    assert [node.returncode for node in nodes] == [0, 0], nodes[0].stdout[-3000:]
    assert prepared(folders[0] / "cache/P") == prepared(folders[1] / "cache/P")
    assert list(losses(nodes[1].stdout)) == [1, 2]


@each_runner
def test_the_recipe(run, model, tmp_path):
    sizes = {"num_hidden_layers": 10, "hidden_size": 64, "intermediate_size": 96}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
    source = save_model(tmp_path / "llama", "llama3", torch.bfloat16, **sizes, **heads)
    AutoTokenizer.from_pretrained(model).save_pretrained(source)
    variables = {"DATA": write(tmp_path / "a.parquet", alpaca_rows()), "HF_DIR": source}
    more = words("--vocab-size 520 --padded-vocab-size 520 --save", tmp_path / "ckpt")
    log = run("llama3-lora.sh", variables | {"WORK_DIR": tmp_path}, more)
    assert list(losses(log)) == list(range(1, 16))
    assert "<|end_header_id|>\n\n⟦" in log and "the validation split is empty" in log
    assert command("export-hf", tmp_path / "ckpt", tmp_path / "adapter", "--adapter") == 0
    trained = tensors(tmp_path / "adapter")
    assert len(trained) == 8 * 7 * 2 and all(x.any() for x in trained.values())


@pytest.mark.slow
def test_the_readmes_example(tmp_path, monkeypatch):
    """Its flags with LoRA, for a few steps, on data that the model has to learn the form of."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alpaca.json").write_text(json.dumps(alpaca_rows()[:160]))
    text = (ROOT / "README.md").read_text().replace("\\\n", " ")
    given = re.search(r"-m mindspeed_adapter.posttrain_gpt (.*)", text)[1]
    given = given.replace("--num-train-epochs 1", "--train-iters 6 --global-batch-size 4")
    lora = "--lora-target-modules all --lr 1e-3 --split 90,10,0 --eval-interval 2"
    places = ["--save", tmp_path / "ckpt", "--output-prefix", tmp_path / "P"]
    log = tune(1, given, lora, places, "--data-path", tmp_path / "alpaca.json")
    held_out = [float(x) for x in re.findall(r"validation loss at .*lm loss value: (\S+)", log)]
    assert held_out[-1] < held_out[0] - 0.1
    assert command("export-hf ckpt adapter --adapter") == 0
    tokenizer, tuned = (
        AutoTokenizer.from_pretrained("adapter"),
        AutoPeftModelForCausalLM.from_pretrained("adapter"),
    )
    question = [{"role": "user", "content": "Go on.\nThe method"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = tuned.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).startswith("The method")
