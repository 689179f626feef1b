"""Raw instruction files become the same samples in every style and format, once."""

import argparse
import json
import shutil
import tracemalloc

import pytest
from transformers import AutoTokenizer

from mindspeed_adapter.cli import preprocess as subcommand
from mindspeed_adapter.data.preparation import Preparation
from tests.support.training import words
from tests.tuning.data import CHATML, alpaca_rows, prepared, write

ANSWERS = ["007", "None", "1e3", "true", 'a, "b";\nc 中文']
ROWS = [
    {
        "instruction": "Q",
        "input": "I" * (n % 2),
        "output": answer,
        "history": [["H", "J"]] * (n % 2),
    }
    | {"system": "S"}
    for n, answer in enumerate(ANSWERS)
]


def messages(row):
    question = "\n".join(filter(None, (row["instruction"], row["input"])))
    texts = [*(text for pair in row["history"] for text in pair), question, row["output"]]
    roles = ["system"] + ["user", "assistant"] * len(texts)
    return [{"role": r, "content": text} for r, text in zip(roles, ["S", *texts], strict=False)]


SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
STYLES = {
    "alpaca": ROWS,
    "messages": [{"messages": messages(row)} for row in ROWS],
    "sharegpt": [
        {
            "conversations": [
                {"from": SHAREGPT[m["role"]], "value": m["content"]} for m in messages(r)
            ]
        }
        for r in ROWS
    ],
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.parquet", "a.csv", "excel.csv"])
def test_every_style_and_format_gives_the_same_samples(run, model, tmp_path, style, name):
    dialect = {"delimiter": ";"} if "excel" in name else {}
    assert run(write(tmp_path / name, STYLES[style], **dialect)) == 0
    tokenizer = AutoTokenizer.from_pretrained(model)
    for row, (ids, labels) in zip(ROWS, prepared(tmp_path / "out/P"), strict=True):
        assert ids == tokenizer.apply_chat_template(messages(row), return_dict=False)
        answers = "J<|im_end|>" * len(row["history"]) + f"{row['output']}<|im_end|>"
        assert tokenizer.decode([x for x in labels if x != -100]) == answers


def test_a_named_handler_reads_history_unless_it_is_left_out(run, tmp_path, capsys):
    path, named = write(tmp_path / "a.jsonl", ROWS), "--handler-name AlpacaStyleInstructionHandler"
    assert run(path, named, ["--map-keys", '{"history": null}']) == 0
    assert "Not used: the column 'history'." in capsys.readouterr().out
    bare = prepared(tmp_path / "out/P")
    assert run(path, named) == 0
    whole = prepared(tmp_path / "out/P")
    renamed = [{"q" if key == "instruction" else key: x for key, x in row.items()} for row in ROWS]
    keys = json.dumps({"prompt": "q", "history": "history", "system": "system"})
    assert run(write(path, renamed), named, ["--map-keys", keys], "--workers 2") == 0
    assert prepared(tmp_path / "out/P") == whole != bare


def test_both_styles_of_tool_turns_agree(run, tmp_path, capsys):
    call, tools = {"name": "add", "arguments": {"a": 1}}, [{"name": "add"}]
    theirs = [
        ("human", "Q"),
        ("function_call", json.dumps(call)),
        ("observation", "2"),
        ("gpt", "A"),
    ]
    row = {
        "conversations": [{"from": who, "value": x} for who, x in theirs],
        "tools": json.dumps(tools),
    }
    assert run(write(tmp_path / "a.jsonl", [row]), "--prompt-type qwen") == 0
    assert f"⟦<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>⟧" in capsys.readouterr().out
    first = prepared(tmp_path / "out/P")
    calls = [{"id": "1", "function": call | {"arguments": '{"a": 1}'}}]
    turns = [
        {"role": "user", "content": [{"type": "text", "text": "Q"}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
        {"role": "assistant", "content": "A"},
    ]
    row = {"messages": turns, "tools": tools}
    assert run(write(tmp_path / "a.jsonl", [row]), "--prompt-type qwen") == 0
    assert prepared(tmp_path / "out/P") == first


def test_parquet_adds_no_nulls_to_tool_calls(run, tmp_path):
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [{"messages": [TURN, {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    found = []
    for name in ("a.jsonl", "a.parquet"):
        assert run(write(tmp_path / name, rows), "--prompt-type qwen") == 0
        found.append(prepared(tmp_path / "out/P"))
    assert found[0] == found[1]


def test_the_report_counts_every_sample(run, tmp_path, capsys):
    pairs = [("Q", "A<|im_end|>"), ("Q", "x " * 99), ("x " * 99, "A"), ("Q", " "), (None, "A")]
    rows = [{"instruction": question, "output": answer} for question, answer in pairs]
    assert run(write(tmp_path / "a.jsonl", rows), "--seq-length 40") == 0
    report = capsys.readouterr().out
    assert (
        "2 samples kept, of which 1 truncated; 3 dropped (2 with no question or answer, 1 "
        in report
    )
    assert "1 turn delimiters" in report and "assistant\n⟦A<|im_end|><|im_end|>⟧" in report
    assert len(prepared(tmp_path / "out/P")[1][0]) == 40


GOOD, TURN = {"instruction": "Q", "output": "A"}, {"role": "user", "content": "Q"}


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([{"q": "Q", "a": "A"}], ["--prompt-type", "qwen"], "found ['q', 'a']. Instructions need"),
        ([GOOD, {"instruction": "Q"}], [], "line 3: no column 'output'; found ['instruction']"),
        ([GOOD, GOOD | {"output": 1.10}], [], "line 3: expected text, not float"),
        ([GOOD | {"history": "[['a', 'b']]"}], [], "line 1: history is not valid JSON"),
        ([GOOD | {"history": ["a"]}], [], "[question, answer] pairs"),
        ([GOOD], ["--map-keys", '{"query": "typo"}'], "no column 'typo'; found ['instruction'"),
        ([GOOD], ["--map-keys", '{"answer": "output"}'], "--map-keys has ['answer']"),
        ([{"messages": [TURN, TURN | {"role": "bot"}]}], [], "line 1: turn 2 needs 'role'"),
        ([{"messages": [TURN | {"content": None}, TURN | {"role": "assistant"}]}], [], "no sample"),
        ([{"messages": [TURN | {"role": "assistant"}]}], [], "no sample is left"),
        ([{"messages": [TURN]}], [], "no sample is left"),
        ([{"text": "T"}], ["--prompt-type", "qwen"], "--prompt-type is for instruction data"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(run, tmp_path, capsys, rows, flags, cause):
    assert run(write(tmp_path / "a.jsonl", rows), flags) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_it_is_prepared_again_only_when_something_changed(model, tmp_path):
    path, own = write(tmp_path / "a.jsonl", ROWS), shutil.copytree(model, tmp_path / "model")
    subcommand.add_arguments(parser := argparse.ArgumentParser())

    def is_reused(*flags, length=None):
        given = words("--input x --output-prefix x --tokenizer-name-or-path", own, *flags)
        job = Preparation(str(path), str(tmp_path / "P"), parser.parse_args(given))
        return "prepared already" in job.refresh(length)

    changes = [
        lambda: None,
        lambda: path.write_text(path.read_text().replace("007", "008")),
        lambda: (own / "chat_template.jinja").write_text("<s>" + CHATML),
        lambda: (own / "tokenizer.json").write_text(
            (own / "tokenizer.json").read_text().replace("<tool_call>", "<other>")
        ),
        # As a kill between two renames leaves it.
        lambda: (tmp_path / "P_packed_labels_document.idx").unlink(),
        lambda: (tmp_path / "P_packed_labels_document.bin").write_bytes(b""),
    ]
    for change in changes:
        change()
        assert (is_reused(), is_reused()) == (False, True)
    path.touch()
    assert is_reused("--workers 2")
    assert not is_reused(length=64)
    assert not is_reused("--prompt-type qwen", length=64)


@pytest.mark.slow
def test_memory_stays_flat_at_ten_times_the_data(run, tmp_path):
    peaks = []
    for copies in (1, 4, 40):  # The first loads the modules.
        path = write(tmp_path / "a.json", alpaca_rows() * copies)
        tracemalloc.start()
        assert run(path) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The index itself grows, by a few numbers a sample in each of the three datasets.
    assert peaks[2] - peaks[1] < 100 * 36 * len(alpaca_rows())
