import functools
import shutil

import pytest

from tests.hf.models import save_model
from tests.support.tokenizers import train_hf_tokenizer


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A function from a kind of model to its folder, which tests must not change."""
    return functools.cache(lambda kind: save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def source(published, tmp_path):
    """A Llama 2 that the test may change."""
    return shutil.copytree(published("llama2"), tmp_path / "source")


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return train_hf_tokenizer(tmp_path_factory.mktemp("tokenizer"))
