"""Cost is linear in a row's size, and a row past a limit is refused by its place."""

import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from mindspeed_adapter.data import json_rows, limits, long_texts
from mindspeed_adapter.data.files import find_files
from mindspeed_adapter.data.rows import ReadOptions, read_rows
from mindspeed_adapter.errors import AdapterError
from tests.support.tokenizers import sample_text

FUZZ = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.values for row in read_rows(find_files(str(path))[0], (), ReadOptions())]


@pytest.mark.parametrize("form", ["[%s]", "%s"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 10_000 + "]" * 10_000, "nested over 100 deep"),
        ("[" * 101 + "]" * 101, "nested over 100 deep"),
        ("9" * 5000, "thousands of digits"),
    ],
    ids=["stack", "limit", "digits"],
)
def test_a_value_past_a_limit(tmp_path, form, value, cause):
    with pytest.raises(AdapterError, match=rf"(row|line) 1: .*{cause}"):
        read(tmp_path / "a.json", form % f'{{"text": "a", "x": {value}}}')
    with pytest.raises(ValueError, match=cause):
        json_rows.decode_cell(value, "history")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.json", '[{"text": "%s'),
        ("a.jsonl", '{"text": "%s"}'),
        ("a.txt", "%s"),
        ("a.csv", "t\n%s"),
    ],
)
def test_a_row_past_the_limit(tmp_path, monkeypatch, name, form):
    monkeypatch.setattr(limits, "ROW_LENGTH", 1000)
    with pytest.raises(AdapterError, match=r"(row 1|line [12]): the row has over"):
        read(tmp_path / name, form % ("x" * 200_000))


@pytest.mark.parametrize("kind", ["bos", "eos", "sentencepiece"])
def test_a_long_text_has_its_own_ids_from_short_calls(
    encode, sentencepiece_file, monkeypatch, kind
):
    pieces = SentencePieceProcessor(model_file=str(sentencepiece_file)).encode
    whole = {"bos": encode, "eos": lambda x: [*encode(x), 2], "sentencepiece": pieces}[kind]
    words = [*" ".join(sample_text()).split(" ")[:3000], *["昇腾。", "\n\n", "  12"] * 200]
    text, lengths = " ".join(random.Random(0).sample(words, len(words))), []
    monkeypatch.setattr(long_texts, "PIECE", 300)
    ids = long_texts.token_ids(lambda x: lengths.append(len(x)) or whole(x), text)
    assert ids.tolist() == whole(text)
    assert max(lengths) < 3000 < len(text) / 5


def test_a_stretch_with_no_break_is_named(preprocess, capsys):
    assert preprocess(["a", "x" * (limits.TOKENIZED_LENGTH + 1)]) == 1
    assert "line 2, column 'text': over 4,194,304 characters" in capsys.readouterr().err


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.integers() | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@settings(FUZZ, max_examples=100)
@given(st.lists(st.fixed_dictionaries({"x": VALUES}), max_size=4), st.integers(1, 40))
def test_an_array_is_read_alike_wherever_its_blocks_end(tmp_path, monkeypatch, rows, block):
    monkeypatch.setattr(json_rows, "BLOCK", block)
    assert read(tmp_path / "a.json", json.dumps(rows, indent=block % 3 or None)) == rows


BITS = [
    *(x.encode() for x in '[]{}",:;\t\n\r\\ 1a'),
    b'"text"',
    b"sep=",
    b"\xff",
    b"\0",
    b"\\ud83d",
]


@FUZZ
@given(st.lists(st.sampled_from(BITS), max_size=25), st.sampled_from(["json", "csv", "tsv", "txt"]))
def test_any_bytes_are_read_or_refused_by_the_files_name(tmp_path, bits, extension):
    try:
        assert all(isinstance(x, dict) for x in read(tmp_path / f"a.{extension}", b"".join(bits)))
    except AdapterError as error:
        assert f"a.{extension}" in str(error)
