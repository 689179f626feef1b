"""DeepSeek-V3's extra losses and bf16 against transformers, and a fault that must be seen."""

import re

import pytest
import torch

from mindspeed_adapter.patching import wrap
from tests.support import deepseek, parity
from tests.support.deepseek import SPEC
from tests.support.layouts import (
    BOTH,
    CHEAP,
    EP2,
    FULL,
    GROUPED,
    OVERLAP,
    OVERLAPS,
    PP2,
    SP2,
    TP2,
)
from tests.support.parity import assert_parity, errors
from tests.support.ranks import run_ranks
from tests.support.training import words

SEQUENCES = {"balancing": "seq_load_balancing_loss", "depths": 2}
MINDSPEED = """
    --moe-tp-extend-ep --moe-token-dispatcher-type alltoall_seq --moe-grouped-gemm --moe-fb-overlap
    --mla-mm-split --mla-up-proj-tp-overlap --recompute-mla-up-proj --moe-zero-memory level0
    --router-gating-in-fp32 --topk-softmax-in-fp32 --mtp-mem-efficient-logits
"""
BATCHES = {"balancing": "load_balancing_loss", "depths": 1}


@pytest.mark.parametrize(
    ("options", "world_size", "flags"),
    [
        (SEQUENCES, 2, f"--seq-aux {SPEC} {BOTH} {OVERLAP} {FULL}"),
        (SEQUENCES, 2, f"--seq-aux {PP2} {GROUPED} {CHEAP}"),
        (BATCHES, 2, f"--moe-router-load-balancing-type aux_loss {SPEC} {EP2} {OVERLAPS}"),
        (SEQUENCES, 2, f"--seq-aux {SPEC} {SP2} {MINDSPEED} {CHEAP} {OVERLAPS}"),
    ],
    ids=["TP2 x EP2", "PP2", "EP2, whole micro-batches", "MindSpeed's speed and memory flags"],
)
def test_auxiliary_and_multi_token_losses(options, world_size, flags):
    expected, logged = deepseek.trained(**options)
    outcome = run_ranks(world_size, parity.train_and_compare, expected, words(flags))
    assert {name for _, names in outcome.results for name in names} == expected.final.keys()
    for found, _ in outcome.results:
        assert all(error <= parity.FP32[kind] for kind, (error, _) in found.items()), found
    assert len(logged) == 1 + options["depths"]
    for name, values in logged.items():
        shown = [float(x) for x in re.findall(rf"\| {name}: (\S+) \|", outcome.log)]
        wanted = torch.tensor(values).view(parity.STEPS, -1).mean(1)
        assert shown == pytest.approx(wanted.tolist(), rel=1e-5), name


def test_bf16_mla_stays_within_its_bound():
    """Dense layers, since one rounding may send a token to another expert."""
    bounds = {"loss": 0.08, "gradient": 0.08}
    assert_parity(deepseek.reference(experts=False), 2, SP2, CHEAP, "--bf16", bounds=bounds)


def sum_the_query_norm_again():
    @wrap("mindspeed_adapter.layers.mla:MLASelfAttention.__init__", reason="A deliberate fault.")
    def unmarked(original, self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.q_layernorm.weight.average_gradients_across_tp_domain = False


def test_a_gradient_summed_twice_is_seen():
    found = errors(deepseek.reference(experts=False), 2, TP2, prepare=sum_the_query_norm_again)
    assert found["gradient"][0] > 0.9
    assert "q_layernorm" in found["gradient"][1]


def test_prediction_before_the_final_norms():
    expected = deepseek.reference(depths=2, before_norms=True)
    parity.assert_parity(expected, 2, PP2, FULL)
