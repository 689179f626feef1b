import pytest

from tests.checkpoints.jobs import Trainer


@pytest.fixture(scope="session")
def train(data_flags):
    return Trainer(data_flags)
