import json

import pytest

from tests.tuning.data import alpaca_rows, chat_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="session")
def alpaca(tmp_path_factory):
    path = tmp_path_factory.mktemp("raw") / "alpaca.json"
    path.write_text(json.dumps(alpaca_rows()[:40]))
    return path
