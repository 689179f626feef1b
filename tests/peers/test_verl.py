"""verl's SFT trainer, on its Megatron engine and Megatron-Bridge. It finds the adapter itself."""

import re

import pyarrow.json
import pyarrow.parquet
import pytest

from tests.peers.environments import python_of
from tests.peers.losses import load, loss_on
from tests.support.training import torchrun

pytestmark = [pytest.mark.across, pytest.mark.slow]

JOB = """
    -m verl.trainer.sft_trainer engine=megatron optim=megatron optim.lr=1e-2
    trainer.logger=[console] data.train_batch_size=4 data.num_workers=0 trainer.total_epochs=3
"""


@pytest.mark.parametrize("split", ["tensor_model_parallel_size", "context_parallel_size"])
def test_it_trains_from_transformers_loss(qwen, chats, offline, split, tmp_path):
    pyarrow.parquet.write_table(pyarrow.json.read_json(chats), data := tmp_path / "chats.parquet")
    options = [f"model.path={qwen}", f"data.train_files={data}", f"engine.{split}=2"]
    options += [f"trainer.default_local_dir={tmp_path}"]
    (done,) = torchrun(2, JOB, options, folders=[tmp_path], env=offline, python=python_of("verl"))
    assert done.returncode == 0, done.stdout[-20000:]
    losses = [float(x) for x in re.findall(r"train/loss:([\d.]+)", done.stdout)]
    print(losses)
    assert losses[0] == pytest.approx(loss_on(load(qwen), chats), abs=0.01)
    assert losses[2] < losses[0] - 0.3
    (exported,) = {each.parent for each in tmp_path.rglob("*.safetensors")}
    assert loss_on(load(exported), chats) < losses[2]
