import pytest
from megatron.training import arguments

from tests.support.training import LLAMA, TINY, words

BASE = words(TINY, LLAMA, "--mock-data --tokenizer-type NullTokenizer --vocab-size 100")


@pytest.fixture
def validated(monkeypatch):
    """The arguments of a launch with these flags, on as many ranks as its pipeline has."""

    def validate(*flags):
        monkeypatch.setattr("sys.argv", ["launch", *BASE, *words(*flags)])
        args = arguments.parse_args()
        args.world_size = args.pipeline_model_parallel_size
        return arguments.validate_args(args)

    return validate
