"""examples/kimi-k2.sh, at its small sizes."""

import json
import math
import os
import re

import pytest

from mindspeed_adapter import cli
from tests.checkpoints.jobs import tracker
from tests.support.ranks import RankFailed
from tests.support.recipes import each_runner, launches
from tests.support.tokenizers import train_hf_tokenizer
from tests.support.training import losses, pretrain, words

SCRIPT = "kimi-k2.sh"
TRUST = "--trust-remote-code"
# The recipe's vocabulary would be nearly all of a small model.
VOCABULARY = "--vocab-size 512 --padded-vocab-size 512"


@pytest.fixture
def environ(corpus, tmp_path, monkeypatch):
    """The recipe's variables, with a tokenizer that ships code, as Kimi-K2's does."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    folder = train_hf_tokenizer(tmp_path / "tokenizer")
    flags = words(
        ["--input", corpus / "text.jsonl", "--output-prefix", tmp_path / "text"],
        ["--tokenizer-type", "PretrainedFromHF", "--tokenizer-name-or-path", folder],
    )
    assert cli.main(["preprocess", *flags, "--append-eod"]) == 0
    settings = folder / "tokenizer_config.json"
    own = {"auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnTokenizer(PreTrainedTokenizerFast): pass\n"
    )
    return os.environ | {
        "DATA": str(tmp_path / "text_text_document"),
        "HF_DIR": str(folder),
        "SAVE_DIR": str(tmp_path / "saved"),
        "SMALL": "1",
    }


@pytest.fixture
def flags(environ):
    return launches(SCRIPT, environ)[0].flags


def test_the_tokenizers_code_is_refused_at_start_up(flags, tmp_path):
    with pytest.raises(RankFailed, match=f"ships its own Python code.*{TRUST}"):
        pretrain(1, flags)
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "saved").exists()


@each_runner
@pytest.mark.timeout(600)
def test_it_trains_saves_and_resumes_under_another_ep(run, environ, flags, tmp_path):
    # At the recipe's own rate, six steps would leave no trace for a lost weight to spoil.
    more = words(TRUST, VOCABULARY, "--lr 3e-3 --save-interval 4")
    log = run(SCRIPT, environ, more)
    assert (tmp_path / "ran").exists()
    assert tracker(tmp_path / "saved") == "6"
    first = losses(log)
    assert list(first) == [1, 2, 3, 4, 5, 6]
    assert first[1] == pytest.approx(math.log(512), abs=0.1)
    assert first[5] < first[1] - 0.05  # Far more than a resume may differ by.
    for name in (r"seq_load_balancing_loss", r"throughput per GPU \(TFLOP/s/GPU\)"):
        assert len(re.findall(rf"{name}: \d", log)) == 6

    other = "--expert-model-parallel-size 4 --expert-tensor-parallel-size 1 --ckpt-step 4"
    resumed = losses(pretrain(4, flags, more, other, ["--save", tmp_path / "again"]))
    assert list(resumed) == [5, 6]
    assert resumed[5] == pytest.approx(first[5], abs=3e-3)
