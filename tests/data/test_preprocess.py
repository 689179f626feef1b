import itertools
import os
import signal
from pathlib import Path

import pytest

from mindspeed_adapter.cli.preprocess import IN_PREPROCESS, NO_EFFECT
from mindspeed_adapter.data import pretraining
from mindspeed_adapter.data.workers import BATCH, ordered_map
from mindspeed_adapter.errors import AdapterError
from tests.support.tokenizers import sample_text

EOD = 1
NUMBERS = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "100000"]
OUTPUT = ["data.prepared", "data_text_document.bin", "data_text_document.idx"]

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.mark.parametrize("workers", [1, 2])
def test_documents_keep_their_ids_and_order(preprocess, written, encode, capsys, workers):
    texts = [part for text in sample_text() for part in text.split("\n\n") if part.strip()][:700]
    rows = ["", *texts, None, " \n"]
    assert preprocess(rows, "--append-eod", "--workers", workers, "--log-interval", 300) == 0
    expected = [[*encode(text), EOD] for text in texts]
    assert written() == expected
    out, err = capsys.readouterr()
    assert f"700 documents, {sum(map(len, expected)):,} tokens, 3 skipped" in out
    assert "100%" in err
    assert "read 600 rows" in err


def test_each_key_gets_a_dataset_and_lists_are_sentences(preprocess, written, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    rows = [{"a": ["1 2", "70000"], "b": ""}, {"a": "4", "b": "5 6"}]
    assert preprocess(rows, "--json-keys", "a", "b", "--append-eod", tokenizer=NUMBERS) == 0
    assert written("a") == [[1, 2], [70000, 99999], [4, 99999]]
    assert written("b") == [[5, 6, 99999]]
    for key, starts in {"a": [0, 2, 3], "b": [0, 0, 1]}.items():
        dataset = IndexedDataset(f"{tmp_path}/out/data_{key}_document")
        assert dataset.document_indices.tolist() == starts


def test_seq_length_and_max_samples(preprocess, written, capsys):
    rows = ["1 2", "1 2 3", "4", "5"]
    assert preprocess(rows, "--seq-length", 3, "--max-samples", 3, tokenizer=NUMBERS) == 0
    assert written() == [[1, 2], [4]]
    assert "1 too long" in capsys.readouterr().out


def test_reading_flags_reach_the_reader(preprocess, written, encode, tmp_path, capsys):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.dat").write_bytes('id:text\n1:"Café" au lait\n'.encode("cp1252"))
    (tmp_path / "raw/b.txt").write_text("text\n")
    flags = ["--input", tmp_path / "raw", "--encoding", "cp1252", "--delimiter", ":"]
    assert preprocess([], *flags, "--input-format", "csv", "--no-quoting") == 0
    assert written() == [encode('"Café" au lait')]
    assert preprocess([], *flags) == 0
    assert written() == [encode("text")]
    assert "a.dat: unknown extension" in capsys.readouterr().err


def test_flags_without_effect_say_so(preprocess, written, encode, capsys):
    flags = ["--n-subs", 4, "--streaming", "--handler-name", "GeneralPretrainHandler"]
    assert preprocess(["a"], *flags) == 0
    assert written() == [encode("a")]
    err = capsys.readouterr().err
    assert "--n-subs has no effect" in err
    assert "--streaming has no effect" in err


def test_the_manual_lists_every_unused_flag():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    flags = " ".join([*NO_EFFECT.values(), *IN_PREPROCESS.values()]).split()
    assert [flag for flag in flags if f"`{flag}`" not in manual] == []


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (["a"], ["--split-sentences"], "--split-sentences is not supported"),
        (["a"], ["--handler-name", "AlpacaStyleInstructionHandler"], "no chat template"),
        (["a", 7], [], "line 2, column 'text': expected text, not int 7"),
        (["a"] * 200 + ["\ud83d"], ["--workers", 2], "line 201, column 'text'"),
        ([{"body": "a"}], [], "no column 'text'; found ['body']"),
        ([], [], "no document to write"),
        (["", None], [], "2 rows were empty"),
    ],
)
def test_a_failed_run_keeps_the_earlier_output(
    preprocess, written, encode, tmp_path, capsys, rows, flags, message
):
    assert preprocess(["earlier"]) == 0
    assert preprocess(rows, *flags) == 1
    assert message in capsys.readouterr().err
    assert written() == [encode("earlier")]
    assert sorted(os.listdir(tmp_path / "out")) == OUTPUT


def test_ids_outside_the_vocabulary_are_refused(preprocess, capsys):
    assert preprocess(["1", "100000"], tokenizer=NUMBERS) == 1
    assert "line 2, column 'text': a token id is outside" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(preprocess, tmp_path, monkeypatch, number):
    monkeypatch.setattr(pretraining, "_texts", lambda value: signal.raise_signal(number))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Off in background jobs.
    try:
        status = preprocess(["a"])
    except SystemExit as stop:
        status = stop.code
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status == 128 + number
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_rename_restores_the_earlier_output(preprocess, written, monkeypatch, failing):
    assert preprocess(["1 2 3"], tokenizer=NUMBERS) == 0
    calls, replace = itertools.count(), Path.replace

    def unreliable(source, target):
        if next(calls) == failing:
            raise OSError("the disk is gone")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    assert preprocess(["4", "5"], tokenizer=NUMBERS) == 1
    assert written() == [[1, 2, 3]]


def test_workers_read_only_a_little_ahead():
    source = iter(range(100_000))
    results = ordered_map(lambda number: number * 2, source, workers=2)
    assert list(itertools.islice(results, 3)) == [0, 2, 4]
    results.close()
    assert next(source) <= 5 * BATCH


def test_a_dead_worker_is_an_error():
    with pytest.raises(AdapterError, match="worker process died"):
        list(ordered_map(os._exit, [1], workers=2))
