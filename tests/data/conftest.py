import json

import pytest

from mindspeed_adapter import cli
from tests.support.tokenizers import train_hf_tokenizer, train_sentencepiece


@pytest.fixture(scope="session")
def hf_folder(tmp_path_factory):
    return train_hf_tokenizer(tmp_path_factory.mktemp("hf"))


@pytest.fixture(scope="session")
def sentencepiece_file(tmp_path_factory):
    return train_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def encode(hf_folder):
    """transformers' own ids for a text."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(hf_folder)
    return lambda text: tokenizer(text).input_ids


@pytest.fixture
def preprocess(tmp_path, hf_folder):
    """Run the command on `rows` (texts or objects), writing to `out/data`. Returns its status."""

    def run(rows, *flags, tokenizer=("--tokenizer-name-or-path", hf_folder)):
        source = tmp_path / "input.jsonl"
        rows = [row if isinstance(row, dict) else {"text": row} for row in rows]
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        argv = ["--input", source, "--output-prefix", tmp_path / "out/data", *tokenizer, *flags]
        return cli.main(["preprocess", *map(str, argv)])

    return run


@pytest.fixture
def written(tmp_path):
    """The sequences that `preprocess` wrote, read by Megatron's own reader."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    def read(column="text"):
        dataset = IndexedDataset(f"{tmp_path}/out/data_{column}_document")
        return [dataset[index].tolist() for index in range(len(dataset))]

    return read
