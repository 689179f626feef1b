"""Running `train_rl` on real Ray."""

import json

import torch
from safetensors.torch import load_file

from tests.hf.models import command
from tests.peers.environments import python_of
from tests.support.python import write_files
from tests.support.ranks import run_ranks
from tests.support.training import run_launcher

REWARD = {"length_reward.py": "def score(args, sample): return len(sample.response)"}


def with_reward(folder, monkeypatch):
    """It is in the working folder, and on no path."""
    monkeypatch.chdir(write_files(folder, REWARD))
    return "--custom-rm-path length_reward.score"


def on_sglang(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # It would compile its sampler and router.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return ["--sglang-python", python_of("sglang"), "--sglang-grammar-backend", "none"]


def exported(folder, step):
    assert command("export-hf", folder / f"iter_{step:07d}", folder.parent / f"hf{step}") == 0
    return load_file(folder.parent / f"hf{step}" / "model.safetensors")


def assert_same_bits(ours, theirs):
    """`ours` may also have a draft model's tensors."""
    assert ours.keys() >= theirs.keys()
    for name, x in theirs.items():
        assert torch.equal(*(each.float().view(torch.int32) for each in (x, ours[name]))), name


def show(kind, value):
    print(f"{kind}: {json.dumps(value)}", flush=True)


def shown(log, kind):
    lines = (line.partition(": ") for line in log.splitlines())
    return [json.loads(text) for name, _, text in lines if name == kind]


def kept(path):
    """The samples of `--save-debug-rollout-data`."""
    return torch.load(path)["samples"]


def _drive(flags, prepare):
    if prepare:
        prepare()
    run_launcher(flags, "mindspeed_adapter.rl.loop:main")


def train_rl(flags, prepare=None):
    """Returns the log. `prepare` runs first, in the driver."""
    return run_ranks(1, _drive, flags, prepare).log
