"""What the manual's table of models says yes to trains, in each family with its own layers."""

import json
import math
import re
from pathlib import Path

import pytest

from tests.layouts.compare import assert_same
from tests.support.layouts import CP2, PP2, SP2
from tests.support.training import losses, pretrain, words
from tests.test_parity import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.across]

NAMES = """qwen3-next gpt-oss deepseek-v3.2 deepseek-v4 longcat glm-4 deepseek-v2 minimax
    phi-3 gemma3 nemotron-h plm""".split()  # noqa: SIM905
RUN = """--mock-data --tokenizer-type NullTokenizer --vocab-size 40 --seq-length 24 --lr 1e-3
    --micro-batch-size 2 --global-batch-size 8 --train-iters 2 --log-interval 1 --eval-iters 0
    --adam-eps 1e-3 --attention-dropout 0"""


def model_of(name):
    folder = re.search(r"--hf-model (\S+)", FAMILIES[name].reference().flags)[1]
    return words(RUN, "--hf-model", folder), json.loads(Path(folder, "config.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_packed_documents_under_cp_and_dualpipev(name):
    flags, config = model_of(name)
    layouts = [(2, CP2)]
    if name != "nemotron-h" and not config.get("tie_word_embeddings", name == "gemma3"):
        layers = config.get("num_layers") or config["num_hidden_layers"]
        empty = ",".join(map(str, range(layers, 4)))
        noop = f"--noop-layers {empty}" * bool(empty)
        layouts += [(2, f"{PP2} --schedules-method dualpipev {noop}")]
    assert_same(words(flags, "--reset-attention-mask --fix-sub-seq-length 7"), layouts)


@pytest.mark.parametrize("name", NAMES)
def test_lora_under_tp(name):
    flags = words(model_of(name)[0], "--lora-target-modules all")
    assert_same(flags, [(2, f"{SP2} --expert-tensor-parallel-size 1")])


@pytest.mark.parametrize("name", NAMES)
def test_mxfp8_moves_the_loss_a_little(name):
    flags = words(model_of(name)[0], "--bf16")
    plain, quantized = (
        losses(pretrain(1, flags, more))[2] for more in ("", "--fp8-format e4m3 --fp8-recipe mxfp8")
    )
    assert quantized != plain and math.isclose(quantized, plain, rel_tol=0.05)
