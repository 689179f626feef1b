import pytest

from examples.tiny_glm import glm, write_task


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny GLM-4 MoE in fp32, with `task.jsonl` beside it."""
    folder = tmp_path_factory.mktemp("rl")
    write_task(folder / "task.jsonl")
    return glm(folder / "model", has_draft=True)
