"""Per-token losses, gradients, three steps and the routers' biases match DeepSeek-V3."""

import re

import pytest
import torch

from mindspeed_adapter.patching import wrap
from tests.support import deepseek, parity
from tests.support.deepseek import SPEC
from tests.support.parity import assert_parity, errors
from tests.support.ranks import run_ranks
from tests.support.training import words

TP2 = "--tensor-model-parallel-size 2"
SP2 = f"{TP2} --sequence-parallel"
EP2 = "--expert-model-parallel-size 2"
PP2 = "--pipeline-model-parallel-size 2"
WHOLE_EXPERTS = "--expert-tensor-parallel-size 1"
GROUPED = "--moe-grouped-gemm --moe-permute-fusion --gemm-gradient-accumulation-fusion"
OVERLAP = f"{GROUPED} --moe-alltoall-overlap-comm"
DISTRIBUTED = """
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 3000
"""
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
CHEAP = "--recompute-norm --recompute-activation-function --loss-chunk-size 16"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
UNFUSED = "--no-use-fused-rmsnorm --no-use-fused-rotary-pos-emb --no-use-flash-attn"

LAYOUTS = {
    "one rank": (1, ""),
    "one rank, unpadded, cheap recomputation": (1, f"{GROUPED} --mla-fa-without-pad {CHEAP}"),
    "EP2, overlap, full recomputation": (2, f"{EP2} {OVERLAP} {FULL} {DISTRIBUTED}"),
    "TP2 x EP2, selective recomputation": (
        2,
        f"{SP2} {EP2} {WHOLE_EXPERTS} {GROUPED} {SELECTIVE} mla_up_proj core_attn moe",
    ),
    "expert TP2, every fusion off": (2, f"{SP2} {UNFUSED}"),
}
# The test of the extra losses has the first three layouts too.
WIDER = {
    "EP2": (2, f"{EP2} {GROUPED}"),
    "PP2": (2, f"{PP2} {GROUPED}"),
    "TP2 x EP2, overlap": (2, f"{SP2} {EP2} {WHOLE_EXPERTS} {OVERLAP}"),
    "TP2 x EP2 x expert TP2, overlap, every cheap recomputation": (
        4,
        f"{SP2} {EP2} {OVERLAP} {DISTRIBUTED} {CHEAP} {SELECTIVE} mla_up_proj",
    ),
    "TP2 x EP2 x expert TP2": (4, f"{SP2} {EP2} {GROUPED}"),
    "interleaved PP2 x EP2, overlap, cheap inside full recomputation": (
        4,
        f"{PP2} --num-layers-per-virtual-pipeline-stage 1 {EP2} {OVERLAP} {FULL} {CHEAP}",
    ),
}


@pytest.mark.parametrize(
    "layout", [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.recipe) for name in WIDER)]
)
def test_fp32(layout):
    assert_parity(deepseek.reference(), *(LAYOUTS | WIDER)[layout], SPEC)


@pytest.mark.parametrize("flags", [f"{TP2} --transformer-impl local", f"{TP2} {CHEAP} {FULL}"])
def test_mla_with_no_spec_and_no_sequence_parallelism(flags):
    assert_parity(deepseek.reference(experts=False), 2, flags)


@pytest.mark.parametrize("flags", [f"{SP2} {SELECTIVE} mla_up_proj", f"{TP2} --rope-type rope"])
def test_queries_without_compression_on_plain_rope(flags):
    assert_parity(deepseek.reference(q_rank=None, yarn=False, experts=False), 2, flags, CHEAP)


def test_split_up_projections_without_sequence_parallelism():
    flags = f"{TP2} --mla-mm-split --recompute-mla-up-proj {FULL}"
    assert_parity(deepseek.reference(experts=False), 2, flags)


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
        (SEQUENCES, 2, f"--seq-aux {SPEC} {SP2} {EP2} {WHOLE_EXPERTS} {OVERLAP} {FULL}"),
        (SEQUENCES, 2, f"--seq-aux {PP2} {GROUPED} {CHEAP}"),
        (BATCHES, 2, f"--moe-router-load-balancing-type aux_loss {SPEC} {EP2} {DISTRIBUTED}"),
        (SEQUENCES, 2, f"--seq-aux {SPEC} {SP2} {MINDSPEED} {CHEAP} {DISTRIBUTED}"),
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
    @wrap("mindspeed_adapter.layers.mla:LatentAttention.__init__", reason="A deliberate fault.")
    def unmarked(original, self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.q_layernorm.weight.average_gradients_across_tp_domain = False


def test_a_gradient_summed_twice_is_seen():
    found = errors(deepseek.reference(experts=False), 2, TP2, prepare=sum_the_query_norm_again)
    assert found["gradient"][0] > 0.9
    assert "q_layernorm" in found["gradient"][1]
