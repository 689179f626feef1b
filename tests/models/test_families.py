"""A family that a user registers is one like any other."""

import json
import re

import pytest
import torch

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.attention import CoreAttention
from mindspeed_adapter.models.family import VARIABLE, families
from tests.hf import models
from tests.hf.models import NO_TEXT, assert_close, assert_identical, our_losses, saving, tensors
from tests.support.layouts import TP2
from tests.support.ranks import run_ranks
from tests.support.training import ROOT


def write_acme(folder):
    """In a process of its own, as each use is, so that only the variable can load the family."""
    from tests.models import acme

    torch.manual_seed(0)
    config = acme.AcmeConfig(**models.SIZES, initializer_range=0.2)
    acme.AcmeForCausalLM(config).save_pretrained(folder)
    return models.their_losses(folder)


def test_a_users_family_loads_trains_and_exports(tmp_path, monkeypatch):
    source, saved, out = (tmp_path / name for name in ("source", "saved", "out"))
    (theirs,) = run_ranks(1, write_acme, source).results
    refusal = run_ranks(1, models.command, "import-hf", source, saved)
    assert refusal.results == [1] and "model_type 'acme' is not supported" in refusal.log

    monkeypatch.setenv(VARIABLE, "tests.models.acme")
    assert_close(our_losses(2, "--hf-model", source, NO_TEXT, TP2, saving(saved)), theirs)
    assert run_ranks(1, models.command, "export-hf", saved, out).results == [0]
    assert_identical(tensors(out), tensors(source))
    assert json.loads((out / "config.json").read_text())["model_type"] == "acme"


def test_a_mistake_in_a_family_is_named():
    with pytest.raises(AdapterError, match=r"unknown options: \['hiden_size'\]"):
        families()["llama"].derive("other", "Other", fixed={"hiden_size": 8})
    with pytest.raises(AdapterError, match="mistral has a family already"):
        families()["llama"].derive("mistral", "Other")


def test_the_manuals_example(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    (tmp_path / "my_family.py").write_text(next(block for block in blocks if "derive" in block))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(VARIABLE, "my_family")
    monkeypatch.setitem(models.KINDS, "ernie", ("ernie4_5", {"head_dim": 8}))
    source = models.save_model(tmp_path / "source", "ernie")
    assert_close(our_losses(1, "--hf-model", source, NO_TEXT), models.their_losses(source))


def test_megatrons_own_provider_hands_out_our_attention():
    from megatron.core.models.backends import LocalSpecProvider

    assert LocalSpecProvider().core_attention() is CoreAttention
