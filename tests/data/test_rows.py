import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from mindspeed_adapter.data.files import find_files
from mindspeed_adapter.data.rows import ReadOptions, read_rows
from mindspeed_adapter.errors import AdapterError

LINES = ["007", "None", "NA", "1e5", '  Café; "so", a|b', "昇腾 训练 🙂", "a\u2028b\x0cc"]
TEXTS = [*LINES, "two\n\nparagraphs"]


def table(texts, delimiter=","):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "text"), *enumerate(texts)])
    return buffer.getvalue()


def dump(texts, **options):
    return [json.dumps({"text": text}, ensure_ascii=False, **options) for text in texts]


CLEAN = {
    "lines.jsonl": "\n".join(dump(TEXTS)) + "\n",
    "lines.json": "\n".join(dump(TEXTS)) + "\n",
    "array.json": "[\n" + ",\n".join(dump(TEXTS)) + "\n]\n",
    "indented.json": "\n".join(dump(TEXTS, indent=2)) + "\n",
    "commas.csv": table(TEXTS),
    "semicolons.csv": table(TEXTS, ";"),
    "pipes.csv": table(TEXTS, "|"),
    "tabs.csv": table(TEXTS, "\t"),
    "excel.csv": "sep=:\n" + table(TEXTS, ":"),
    "tabs.tsv": table(TEXTS, "\t"),
    "lines.txt": "\n".join(LINES) + "\n",
}


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, format=None, **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        files, _ = find_files(str(path), format)
        return [row.values["text"] for row in read_rows(files, ["text"], ReadOptions(**options))]

    return read


@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(read, name):
    clean, expected = CLEAN[name], LINES if name.endswith(".txt") else TEXTS
    assert read(name, clean) == expected
    assert read(name.upper(), clean) == expected
    assert read(name, "\ufeff" + clean.replace("\n", "\r\n")) == expected
    assert read(name, clean.replace("\n", "\r")) == expected
    assert read(name, f"\n \n{clean}\n\n") == expected
    assert read(name, clean.rstrip("\n")) == expected
    assert read(name + ".gz", gzip.compress(clean.encode())) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gb18030"])
@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "commas.csv", "lines.txt"])
def test_another_encoding_is_refused_until_it_is_named(read, name, encoding):
    expected = read(name, CLEAN[name])
    is_valid = encoding == "utf-16-le" and name != "lines.txt"  # It decodes, and does not parse.
    with pytest.raises(AdapterError, match=name if is_valid else "--encoding"):
        read(name, CLEAN[name].encode(encoding))
    assert read(name, encoding=encoding) == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", table(["x" * 300_000]), {}, ["x" * 300_000]),
        ("a.csv", 'ID, Text\n1, "a, b"\n,\n2, c,\n', {}, ["a, b", "c"]),
        ("a.csv", "Text,text\na,b\n", {}, ["b"]),
        ("a.csv", "text;a, b, c\nx, y;z\n", {}, ["x, y"]),
        ("a.csv", "text\na;b\n", {}, ["a;b"]),
        ("a.csv", "text\na,b\n", {"delimiter": ";"}, ["a,b"]),
        ("a.tsv", 'text\n"Hi," she said\n', {"quoted": False}, ['"Hi," she said']),
        ("a.txt", "a \t\n\ufeffb\0c\n", {}, ["a", "b\0c"]),
        ("a.jsonl", '{"text": "a", "score": NaN}\n\ufeff{"text": "b"}', {}, ["a", "b"]),
        ("a.json", r'[{"text": "\ud83dx", "score": NaN}] [] [{"text": "b"}]', {}, ["\ud83dx", "b"]),
        ("a.tsv", 'id\ttext\n1\t"a\n\tb"\n', {"format": "csv"}, ["a\n\tb"]),
        ("a.raw", "a\n", {"format": "text"}, ["a"]),
    ],
    ids=range(12),
)
def test_awkward_files(read, name, content, options, expected):
    assert read(name, content, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', r"line 2: no column 'text'; found \['body'"),
        ("a.json", '[{"text": "a"}, {"text": "b"}, {"text": c}]', "row 3: not valid JSON"),
        ("a.json", '[{"text": "a"}, {"text": "b"', "row 2: not valid JSON"),
        ("a.json", '[{"text": "a"}, {"text": "b", "text": "c"}]', "row 2: the key 'text' has two"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', "row 2: not valid JSON"),
        ("a.json", '[{"text": "a"},]', "row 2: not valid JSON"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n', "line 2: a quote joins 3 lines.*--no-quoting"),
        ("a.json", '["a"]', "row 1: expected an object"),
        ("a.csv", "id;body\n1;a\n", r"found \['id', 'body'\]"),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.csv", '\nid,text\n1,"a\nb"\n2,c,d\n', "line 5: 3 fields"),
        ("a.csv", "text,id\na\n", "line 2: 1 fields"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: broken quoting.*--no-quoting"),
        ("a.txt", b"plain\n" * 5000 + b"caf\xe9\nend\n", "line 5001: not utf-8"),
        ("a.txt", "привет мир\nи всё\n".encode("utf-16-le"), "--encoding"),
        ("a.txt.gz", gzip.compress(b"line\n" * 100)[:-10], "cannot read"),
        ("a.parquet", "not Parquet at all", "cannot read .* as parquet"),
        ("a.xlsx", "", "--input-format"),
        ("absent.txt", None, "no file found"),
    ],
    ids=range(20),
)
def test_faults_are_named(read, name, content, message):
    with pytest.raises(AdapterError, match=message):
        read(name, content)


def test_parquet(read, tmp_path):
    texts = [*TEXTS, None] * 100
    data = pyarrow.table({"id": range(len(texts)), "text": texts})
    pyarrow.parquet.write_table(data, tmp_path / "a.parquet", row_group_size=301)
    assert read("a.parquet") == texts
    pyarrow.parquet.write_table(data.rename_columns(["id", "body"]), tmp_path / "a.parquet")
    with pytest.raises(AdapterError, match=r"found \['id', 'body'\]"):
        read("a.parquet")


def test_folders_and_patterns(read, tmp_path):
    folder = tmp_path / "corpus [v2]"
    (folder / "more").mkdir(parents=True)
    contents = {"b.txt": "b", "a.csv": "text\na", "more/c.txt": "c", ".d.txt": "d", "e.md": "e"}
    for name, content in contents.items():
        (folder / name).write_text(content)
    assert read(folder.name) == ["a", "b", "c"]
    assert read("corpus*/*.txt") == ["b"]
    files, left_out = find_files(str(folder))
    assert left_out == [folder / "e.md"]

    steps = []
    list(read_rows(files, [], ReadOptions(), steps.append))
    assert sum(steps) == len("text\na" + "b" + "c")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.txt", "a.parquet"])
def test_memory_does_not_follow_file_size(tmp_path, name):
    generator = random.Random(0)
    texts = [generator.randbytes(1000).hex() for _ in range(10_000)]  # 20 MB
    path = tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)
    elif name == "a.json":
        path.write_text(json.dumps([{"text": text} for text in texts]))
    else:
        path.write_text("\n".join(dump(texts) if name == "a.jsonl" else ["text", *texts]))

    tracemalloc.start()
    try:
        for row in read_rows(find_files(str(path))[0], ["text"], ReadOptions()):
            last = row.values["text"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert last == texts[-1]
    assert peak < path.stat().st_size / 3
