"""Talking to a model and scoring it, against transformers and the harness themselves."""

import csv
import io
import json
import runpy
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.hf.models import assert_identical, command, tensors
from tests.support.ranks import run_ranks
from tests.support.training import words
from tests.tuning.data import alpaca_rows, chat_model, write
from tests.tuning.test_training import tune

GREEDY = "--max-new-tokens 6 --temperature 0"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    """A LoRA checkpoint, its adapter and its merged model."""
    folder = tmp_path_factory.mktemp("tuned")
    data = (
        "--data-path",
        write(folder / "a.json", alpaca_rows()[:4]),
        "--output-prefix",
        folder / "P",
    )
    run = "--seq-length 128 --lr 0.1 --train-iters 3 --lora-target-modules all --save"
    tune(1, "--hf-model", model, *data, run, folder / "ckpt")
    assert command("export-hf", folder / "ckpt", folder / "merged") == 0
    assert command("export-hf", folder / "ckpt", folder / "adapter", "--adapter") == 0
    return folder


def greedy(folder, *texts, is_chat=True, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    ids = tokenizer(texts[0])
    if is_chat:
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
    prompt = torch.tensor([ids["input_ids"]])
    model = AutoModelForCausalLM.from_pretrained(folder)
    found = model.generate(prompt, max_new_tokens=6, **options)
    return tokenizer.decode(found[0, prompt.shape[1] :], skip_special_tokens=True)


def test_generate_prints_transformers_reply_and_nothing_else(model, tuned, capsys):
    wanted = greedy(tuned / "merged", "Hi")
    assert wanted and wanted != greedy(model, "Hi")
    for name in ("merged", "ckpt", "adapter"):
        capsys.readouterr()
        assert command("generate", tuned / name, "--prompt Hi", GREEDY) == 0
        assert capsys.readouterr().out == f"{wanted}\n"
    assert command("generate", model, "--prompt Hi --no-chat-template", GREEDY) == 0
    assert capsys.readouterr().out == greedy(model, "Hi", is_chat=False) + "\n"


def test_a_seed_repeats_a_sample(model, capsys):
    def sample(seed):
        assert command("generate", model, "--prompt Hi --temperature 2 --seed", seed) == 0
        return capsys.readouterr().out

    assert sample(1) == sample(1) != sample(2)


def test_chat_keeps_the_conversation_until_it_is_cleared(model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hi\n\nMore\n{'x ' * 300}\nclear\nMore\n"))
    first = greedy(model, "Hi")
    wanted = [first, greedy(model, "Hi", first, "More"), greedy(model, "More")]
    capsys.readouterr()
    assert command("chat", model, GREEDY) == 0
    out, err = capsys.readouterr()
    assert out == "\n".join([*wanted, ""]) and "and the model takes 256" in err


def test_chat_follows_the_beams_and_the_length_of_the_history(model, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nMore\nLast\n"))
    first = greedy(model, "Hi", num_beams=4)
    second = greedy(model, "Hi", first, "More", num_beams=4)
    third = greedy(model, "More", second, "Last", num_beams=4)
    assert first != greedy(model, "Hi")
    assert third != greedy(model, "Hi", first, "More", second, "Last", num_beams=4)
    capsys.readouterr()
    assert command("chat", model, GREEDY, "--num-beams 4 --history-turns 1") == 0
    assert capsys.readouterr().out == f"{first}\n{second}\n{third}\n"


@pytest.fixture(scope="module")
def exam(tmp_path_factory):
    """MMLU's files, C-Eval's of the same questions, and the harness's own task on them."""
    folder = tmp_path_factory.mktemp("exam")
    rows = [
        [x["input"], *x["output"].split()[:4], "ABCD"[n % 4]]
        for n, x in enumerate(alpaca_rows()[:25])
    ]
    rows[3][0] = '{{ 7 * 7 }}, "quoted"'
    for split, part in {"dev": rows[:1], "test": rows[1:], "val": rows[1:]}.items():
        (folder / split).mkdir()
        with (folder / split / f"old_art_{split}.csv").open("w", encoding="utf-8-sig") as file:
            numbered = [
                ["id", "question", *"ABCD", "answer"],
                *([n, *x] for n, x in enumerate(part)),
            ]
            csv.writer(file).writerows(numbered if split == "val" else part)
        docs = [{"question": x[0], "choices": x[1:5], "answer": "ABCD".index(x[5])} for x in part]
        write(folder / f"{split}.jsonl", docs)
    from lm_eval import tasks

    published = f"{tasks.__path__[0]}/mmlu/default/_default_template_yaml"
    files = {split: str(folder / f"{split}.jsonl") for split in ("dev", "test")}
    task = {"include": published, "task": "own", "dataset_path": "json", "num_fewshot": 1}
    task["description"] = (
        "The following are multiple choice questions (with answers) about old art.\n\n"
    )
    (folder / "own.yaml").write_text(json.dumps(task | {"dataset_kwargs": {"data_files": files}}))
    return folder


def scores(folder, *flags):
    assert command("evaluate", *flags, "--output", folder / "scores.json") == 0
    return {row["task"]: row["value"] for row in json.loads((folder / "scores.json").read_text())}


@pytest.mark.ci
def test_evaluate_gives_the_harnesss_own_score(tuned, exam, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    asked, score = [], HFLM.loglikelihood

    def record(self, requests, **options):
        asked.append(([x.args for x in requests], found := score(self, requests, **options)))
        return found

    monkeypatch.setattr(HFLM, "loglikelihood", record)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    manager = TaskManager(include_path=str(exam), include_defaults=False)
    theirs = simple_evaluate(
        "hf", f"pretrained={tuned / 'merged'}", ["own"], device="cpu", task_manager=manager
    )
    wanted = theirs["results"]["own"]["acc,none"]
    assert scores(exam, tuned / "merged", "--tasks own --include-path", exam) == {"own": wanted}
    local = scores(exam, tuned / "ckpt", "--tasks mmlu --task-data-path", exam / "test")
    assert local == {"mmlu_old_art": wanted, "mmlu": pytest.approx(wanted)}
    assert asked[0] == asked[1] == asked[2]
    assert "ceval" in scores(
        exam, tuned / "adapter", "--tasks ceval --limit 3 --task-data-path", exam
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate {model}x --prompt Hi", "Did you mean"),
        ("generate {model} --prompt Hi --no-chat-template --system S", "needs a chat template"),
        ("chat {exam}", "is no whole `torch` or `torch_dist` checkpoint"),
        ("evaluate {model} --tasks mmlu --task-data-path {exam}/dev", "no file named SUBJECT_test"),
        ("evaluate {model} --tasks boolq --task-data-path {exam}", "mmlu or ceval"),
    ],
)
def test_mistakes_are_named(line, message, model, exam, capsys):
    assert command(line.format(model=model, exam=exam)) == 1
    assert message in capsys.readouterr().err


def script(name, *flags):
    sys.argv, sys.stdin = [name, *words(*flags)], io.StringIO("Hi\n")
    runpy.run_module(f"mindspeed_adapter.{name}", run_name="__main__")


LAUNCH = "--use-mcore-models --num-layers 4 --tensor-model-parallel-size 2 --ckpt-format torch"


def test_mindspeeds_conversion_and_inference_scripts(model, tuned, tmp_path):
    def convert(kinds, source, target, *more):
        flags = "--load-model-type {} --save-model-type {} --load-dir".format(*kinds.split())
        run_ranks(
            1, script, "convert_ckpt_v2", flags, source, "--save-dir", tmp_path / target, *more
        )

    convert("hf mg", model, "mg", "--target-tensor-parallel-size 2 --model-type-hf llama2")
    convert("mg hf", tmp_path / "mg", "hf", "--hf-cfg-dir", model, "--lora-load", tuned / "ckpt")
    assert_identical(tensors(tmp_path / "hf"), tensors(tuned / "merged"))
    convert("mg hf", tmp_path / "mg", "peft", "--lora-load", tuned / "ckpt", "--save-lora-to-hf")
    assert_identical(tensors(tmp_path / "peft"), tensors(tuned / "adapter"))
    flags = LAUNCH, GREEDY, "--load", tmp_path / "mg", "--tokenizer-name-or-path", model
    log = run_ranks(2, script, "inference", *flags, "--prompt Go --hf-chat-template").log
    assert log.count(f"greedy: {greedy(model, 'Go')}") == 1 and greedy(model, "Hi") in log


def test_an_added_eos_token_ends_a_reply(model):
    ends = {x: n for x, n in AutoTokenizer.from_pretrained(model).vocab.items() if x.isalpha()}
    wanted = greedy(model, "Go", is_chat=False, eos_token_id=list(ends.values()))
    assert wanted != greedy(model, "Go", is_chat=False)
    flags = GREEDY, "--load", model, "--task greedy --prompt Go --add-eos-token", *ends
    assert f"greedy: {wanted}\n" in run_ranks(1, script, "inference", *flags).log


@pytest.mark.ci
def test_mindspeeds_evaluation_script(model, exam):
    flags = LAUNCH, "--load", model, "--task mmlu --task-data-path", exam / "test"
    log = run_ranks(2, script, "evaluation", *flags, "--max-new-tokens 1 --no-chat-template").log
    wanted = scores(exam, model, "--tasks mmlu --task-data-path", exam)["mmlu"]
    assert log.count(f"| mmlu         | acc    | {wanted:.4f} | 24") == 1
