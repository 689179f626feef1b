"""Prompts, rewards, advantages and packs."""

import asyncio
import json
import time
from argparse import Namespace
from contextlib import closing
from itertools import chain

import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import AutoTokenizer

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.patches.training.rl import feature
from mindspeed_adapter.rl import answers, batching
from mindspeed_adapter.rl.objective import KL, advantages
from mindspeed_adapter.rl.prompts import read_prompts, take
from mindspeed_adapter.rl.rewards import Rewards
from mindspeed_adapter.rl.rollout import encode
from mindspeed_adapter.rl.sample import Sample
from tests.support.python import write_files
from tests.tuning.data import write

ASKED = "<user> max 1 2 <assistant>"
EQUAL = [
    ("42", 42),
    ("42", 42.0),
    ("042", "42"),
    ("42.0", r"\boxed{42}"),
    ("0.5", r"\frac{1}{2}"),
    (r"\dfrac12", "1/2"),
    (r"-\frac{1}{2}", r"\frac{-1}{2}"),
    ("1,000", "1000"),
    (r"\$5", "5"),
    (r"50\%", "50"),
    (r"30^\circ", "30"),
    (r"5 \text{ cm}", "5"),
    ("x = 3", "3"),
    (r"\text{Yes}", "yes"),
    (r"\sqrt8", r"2\sqrt{2}"),
    (r"\left( 1, 2 \right)", "(1,2)"),
    ("(x+1)^2", "x^2+2x+1"),
    (r"\{1, 2\}", r"\{2,1\}"),
    (r"\Gamma(3)", "2"),
    ("0.00001", 1e-5),
]
UNEQUAL = [
    ("41", "42"),
    ("2/4", "1/2"),
    ("(2,1)", "(1,2)"),
    ("[1,2)", "(1,2)"),
    ("3.1", "3"),
    ("1", ""),
    ("", ""),
    ("1, 2, 3", "3"),
    ("0.0000001", "0.0000002"),
]


def reward(function, response, label, **metadata):
    return function(None, Sample("", response, label, metadata))


def test_answers():
    scores = {
        pair: reward(answers.math, rf"\boxed{{{pair[0]}}}", pair[1]) for pair in EQUAL + UNEQUAL
    }
    assert [pair for pair, score in scores.items() if score != (pair in EQUAL)] == []


@pytest.mark.parametrize(
    ("response", "thinking", "plain"),
    [
        (r"\boxed{7}", 0, 1),
        (r"\boxed{1}</think>\boxed{2} or \boxed{7}.", 1, 1),
        (r"</think>\boxed{7}</think>7", 0, 1),
        (r"###Response \boxed{7} ###Response", 1, 1),
        (r"</think>\boxed{7} \boxed{7", 0, 0),
        ("</think>7", 0, 0),
    ],
)
def test_where_the_answer_is(response, thinking, plain):
    assert reward(answers.deepscaler, response, "7") == thinking
    assert reward(answers.math, response, "7") == plain


def test_an_answer_is_never_run(tmp_path):
    code = f"open('{tmp_path}/made','w')"
    for answer in (code, rf"\text{{{code}}}", f"1+{code}", rf"\{{{code}\}}", f"({code},1)"):
        assert reward(answers.math, rf"\boxed{{{answer}}}", "1") == 0
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "response", "label", "score"),
    [
        ("f1", "The cat, sat.", "a cat sat down", 0.8),
        ("f1", "yes it is", "Yes", 0),
        ("f1", "", "the", 0),
        ("gpqa", "The answer is B.</think>I pick option (C), not A", "c", 1),
        ("gpqa", "A first answer: A. Final answer: **D**", 3, 1),
        ("gpqa", "A guess, but B is correct", "blue", 1),
        ("gpqa", "It must be Blue!", "B", 1),
        ("gpqa", "the answer because of a reason", "B", 0),
        ("gpqa", "not a clue", "A", 0),
    ],
)
def test_text_rewards(function, response, label, score):
    choices = ["red", "blue", "green", "grey"]
    assert reward(getattr(answers, function), response, label, choices=choices) == score


def test_dapo():
    right = [
        "Answer: 1200",
        "Answer: 3\nanswer : $\\boxed{1,200}$.",
        "Answer: x = 1200 km<|im_end|>",
    ]
    wrong = ["1200", "Answer: -1200", "Answer: 1200.5", r"Answer: \sqrt{1200}", "Answer: 1200 or 3"]
    wrong += ["Answer: 1200" + "\n" * 300]
    assert [reward(answers.dapo, x, 1200.0)["score"] for x in right + wrong] == [1] * 3 + [-1] * 6
    assert answers.dapo_score(r"\boxed{7}", "7", strict_box_verify=True)["acc"]


def score(samples, **settings):
    async def work():
        return await asyncio.gather(*map(rewards.score, samples))

    with closing(Rewards(Namespace(**{"custom_rm_path": None} | settings))) as rewards:
        return asyncio.run(work()), rewards.timeouts


def test_an_endless_answer_scores_nothing_and_a_row_may_choose_its_reward():
    samples = [Sample("", text, "1") for text in (r"\boxed{9^{9^{9^{9}}}}", r"\boxed{1}")]
    samples += [Sample("", r"so \boxed{1 2}", "1 3", {"rm_type": "boxed_f1"})]
    samples += [Sample(metadata={"rm_type": "random"})] * 40
    start, (found, timeouts) = time.monotonic(), score(samples, rm_type="math", rm_timeout=3)
    assert (found[:3], set(found[3:]), timeouts) == ([0, 1, 0.5], {0, 1}, 1)
    assert time.monotonic() - start < 60


def test_a_users_reward(tmp_path, monkeypatch):
    source = (
        "def score(args, sample): return args.lr * float(sample.response) + sample.is_truncated"
    )
    files = {"mine.py": f"{source}\ndef odd(x): ...", "theirs.py": "import slime.utils"}
    monkeypatch.syspath_prepend(write_files(tmp_path, files))
    settings = {"custom_rm_path": "mine.score", "rm_timeout": 30, "lr": 2.0}
    assert score([Sample("", "1.5", status=Sample.Status.TRUNCATED)], **settings) == ([4.0], 0)
    with pytest.raises(AdapterError, match="failed: ValueError"):
        score([Sample("", "x")], **settings)
    for path in ("mine.odd", "mine.absent", "absent.score", "print(1)"):
        with pytest.raises(AdapterError, match=r"must name a function\(args, sample\)"):
            Rewards(Namespace(custom_rm_path=path))
    with pytest.raises(AdapterError, match=r"Import from mindspeed_adapter\.rl\.rollout"):
        Rewards(Namespace(custom_rm_path="theirs.score"))


def test_advantages():
    assert advantages([1, 0, 0, 0, 2, 2, 2, 2], 4) == pytest.approx(
        [0.75 / 0.500001, *[-0.25 / 0.500001] * 3, 0, 0, 0, 0]
    )
    assert advantages([1, 3], 1) == [0, 0]


def test_a_clamped_kl_has_a_finite_gradient():
    far = torch.tensor([200.0, -200.0], requires_grad=True)
    (kl := KL["low_var_kl"](far)).sum().backward()
    assert (kl.tolist(), far.grad.tolist()) == ([10, 10], [0, 0])


def layout(ranks, cp=1, balance=True, virtual=None):
    return Namespace(
        data_parallel_size=ranks,
        context_parallel_size=cp,
        use_dynamic_batch_size=True,
        max_tokens_per_gpu=20,
        balance_data=balance,
        virtual_pipeline_model_parallel_size=virtual,
        microbatch_group_size_per_vp_stage=None,
        pipeline_model_parallel_size=2,
    )


@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=40),
    args=st.builds(layout, st.integers(1, 4), st.integers(1, 3), st.booleans(), st.booleans()),
)
def test_packs_hold_each_sample_once_and_fit(lengths, args):
    shares, cp = batching.share(args, lengths), args.context_parallel_size
    packs = list(chain(*shares))
    assert sorted(chain(*packs)) == list(range(len(lengths)))
    assert {len(own) for own in shares} == {len(packs) // args.data_parallel_size}
    assert not (args.virtual_pipeline_model_parallel_size and len(shares[0]) % 2)
    assert all(packs) or max(map(len, packs)) == 1
    for pack in packs:
        assert len(pack) == 1 or sum(batching.padded(lengths[i], cp) for i in pack) <= 20 * cp


def test_balancing_evens_the_tokens():
    lengths = [90, 21, 80, 22, 70, 23, 60, 24]

    def totals(balance):
        shares = batching.share(layout(2, balance=balance), lengths)
        return sorted(sum(lengths[i] for i in chain(*own)) for own in shares)

    assert (totals(False), totals(True)) == ([90, 300], [195, 195])
    assert batching.first_fit([12, 15, 8, 5, 30], 20) == [[0, 2], [1, 3], [4]]


@pytest.fixture(scope="module")
def read(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    keys = {"input_key": "prompt", "label_key": "label", "apply_chat_template": True}
    unset = dict.fromkeys(("input_format", "delimiter", "no_quoting", "enable_thinking"))
    given = {flag.dest: flag.default for flag in feature.flags} | keys | unset
    given |= {"encoding": "utf-8", "context_length": 16, "rm_type": "math"}
    return lambda path, cap=None, **more: read_prompts(
        Namespace(**given | {"rollout_max_response_len": cap} | more), str(path), tokenizer, True
    )


def test_text_and_messages_give_the_same_prompt(read, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'\xef\xbb\xbf{"prompt": "max 1 2", "label": "2"}\r\n\r\n')
    rows = [{"prompt": [{"role": "user", "content": "max 1 2"}], "label": "2"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    (prompt,) = read(tmp_path / "a.jsonl")
    assert (prompt.text, prompt.length, prompt.label) == (ASKED, 5, "2")
    assert read(tmp_path / "a.parquet") == [prompt]
    assert read(tmp_path / "a.jsonl", 3, apply_chat_template=False)[0].text == "max 1 2"
    with pytest.raises(AdapterError, match="Add --apply-chat-template"):
        read(tmp_path / "a.parquet", apply_chat_template=False)


def test_prompts_are_read_as_in_tuning(read, tmp_path, capsys):
    parts = [{"from": "Human", "value": [{"type": "text", "text": "max 1 2"}]}]
    rows = [{"PROMPT": parts, "Label": 0.5, "source": "s"}]
    for name, label in (("a.csv", "0.5"), ("a.json", 0.5)):
        (prompt,) = read(write(tmp_path / name, rows))
        assert (prompt.text, prompt.label) == (ASKED, label)
        assert "Not used: the column 'source'." in "".join(capsys.readouterr())
    (prompt,) = read(write(tmp_path / "a.json", [{"prompt": "1", "system": "2", "label": 1}]))
    assert prompt.text == "<system> 2 <user> 1 <assistant>"


def test_metadata_and_the_templates_variables_arrive_and_long_prompts_do_not(read, tmp_path):
    rows = [{"prompt": "1 " * n, "label": 1, "Extra": {"n": n}} for n in (1, 20, 3)]
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        found = read(write(tmp_path / name, rows), metadata_key="extra", rollout_max_prompt_len=5)
        assert [prompt.metadata for prompt in found] == [{"n": 1}, {"n": 3}]
    variables = {"chat_template": "{{ word }}", "word": "max"}
    assert read(tmp_path / "a.csv", apply_chat_template_kwargs=variables)[0].text == "max"


def test_plain_text_gets_no_start_token(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    adding = processors.TemplateProcessing("<eos> $A", special_tokens=[("<eos>", 0)])
    tokenizer.backend_tokenizer.post_processor = adding
    assert (tokenizer.encode("max"), encode(tokenizer, "max")) == ([0, 4], [4])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input": "1", "label": 1}, "line 1: no column 'prompt'.*--input-key"),
        ({"prompt": "1"}, "--label-key"),
        ({"prompt": " ", "label": 1}, "a prompt is text"),
        ({"prompt": [{"text": "1"}], "label": 1}, "turn 1 needs 'role'"),
        ({"prompt": [{"role": "Usr", "content": "1"}], "label": 1}, "one of.*'Usr'"),
        (
            {"prompt": "[{'role': 'user'}]", "label": 1},
            "line 1: the conversation is not valid JSON",
        ),
        ({"prompt": "1 \ud83d", "label": 1}, "line 1: .*surrogates"),
        ({"prompt": "1", "label": 1, "images": ["a.png"]}, "line 1: the column images"),
        ({"prompt": "1", "label": 1, "tools": [{"name": "add"}]}, "leaves out the tool 'add'"),
        ({"prompt": "1", "label": " "}, "label must be text or a number"),
        ({"prompt": "1", "label": float("nan")}, "label must be text or a number"),
        ({"prompt": [{"role": "user", "content": ""}], "label": 1}, "needs content"),
        ({"prompt": [{"role": "system", "content": None}], "label": 1}, "needs content"),
        ({"prompt": "1", "label": None}, "label must be text or a number"),
        ({"prompt": "1 " * 10, "label": 1}, "do not fit the model's context of 16"),
        ({"prompt": "1", "label": 1, "metadata": "a"}, "must be a JSON object"),
        ({"prompt": "1", "label": 1, "metadata": {"rm_type": "a"}}, "line 1: There is no reward"),
        ({"prompt": "1", "label": 0.5, "metadata": {"rm_type": "dapo"}}, "needs whole numbers"),
        (None, "no prompts"),
    ],
)
def test_bad_prompts(read, tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(row) if row else "")
    with pytest.raises(AdapterError, match=message):
        read(tmp_path / "a.jsonl", 4)


def test_batches_wrap_into_a_new_shuffle():
    prompts = list(range(10))
    assert take(prompts, 8, 4, None) == [8, 9, 0, 1]
    two = take(prompts, 0, 20, 42)
    assert sorted(two[:10]) == sorted(two[10:]) == prompts != two[:10] != two[10:]
    assert take(prompts, 7, 6, 42) == two[7:13]
