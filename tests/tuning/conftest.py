import json

import pytest

from tests.hf.models import command
from tests.tuning.data import alpaca_rows, chat_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def alpaca(tmp_path_factory):
    path = tmp_path_factory.mktemp("raw") / "alpaca.json"
    path.write_text(json.dumps(alpaca_rows()[:40]))
    return path


@pytest.fixture
def run(model, tmp_path):
    def preprocess(path, *flags):
        output = ["--output-prefix", tmp_path / "out/P", "--tokenizer-name-or-path", model]
        return command("preprocess --input", path, output, *flags)

    return preprocess
