"""Per-token losses, gradients and three optimizer steps match transformers' Llama."""

import pytest

from mindspeed_adapter.patching import wrap
from tests.support import llama
from tests.support.parity import assert_parity, errors

TP2 = "--tensor-model-parallel-size 2"
SP2 = f"{TP2} --sequence-parallel"
PP2 = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
# Small buckets, so that the output layer's weight arrives in a gather of its own.
OVERLAPS = """
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 3000
"""
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
CHEAP = "--recompute-norm --recompute-activation-function --loss-chunk-size 48"
UNFUSED = """
    --no-use-fused-rmsnorm --no-use-fused-swiglu --no-use-fused-rotary-pos-emb --no-use-flash-attn
    --no-use-fused-cross-entropy --no-use-fused-adamw
"""

LAYOUTS = {
    "one rank": (1, ""),
    "TP2 with sequence parallelism": (2, SP2),
    "PP2": (2, PP2),
    "interleaved PP2": (2, INTERLEAVED),
    "DP2 with both overlaps": (2, OVERLAPS),
    "full recomputation": (1, FULL),
    "cheap recomputation, TP2": (2, f"{TP2} {CHEAP}"),
    "cheap recomputation, DP2 with both overlaps": (2, f"{OVERLAPS} {CHEAP}"),
    "cheap inside full recomputation": (2, f"{SP2} {FULL} {CHEAP}"),
    "selective recomputation": (
        1,
        "--recompute-granularity selective --recompute-modules core_attn layernorm mlp",
    ),
    "every fusion off": (2, f"{SP2} {UNFUSED} --recompute-activation-function"),
    "more TP ranks than KV heads": (4, "--tensor-model-parallel-size 4"),
    "TP2 x interleaved PP2 x DP2": (8, f"{SP2} {INTERLEAVED} {OVERLAPS} {CHEAP}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp32(layout):
    assert_parity(llama.reference(), *LAYOUTS[layout], llama.SPEC)


@pytest.mark.parametrize("impl", ["local", "transformer_engine"])
def test_default_layers(impl):
    assert_parity(llama.reference(), 2, SP2, f"--transformer-impl {impl}")


@pytest.mark.parametrize("flags", [f"{PP2} {CHEAP}", f"{SP2} {CHEAP}", OVERLAPS])
def test_tied_embeddings(flags):
    assert_parity(llama.reference(tied=True), 2, flags)


def test_llama3_rope_scaling_takes_all_four_flags():
    assert_parity(llama.reference(scaled=True), 1, llama.SCALING_FLAGS)


@pytest.mark.parametrize(
    ("flags", "bounds"),
    [
        ("--bf16", {"loss": 0.08, "gradient": 0.08}),
        ("--fp16 --initial-loss-scale 1024", {"loss": 0.01, "gradient": 0.015}),
    ],
)
@pytest.mark.parametrize("layout", [f"{SP2} {CHEAP}", OVERLAPS])
def test_half_precision_stays_within_its_bound(flags, bounds, layout):
    """Over all three steps. Weights are left out: rounding them moves them as far as a step."""
    assert_parity(llama.reference(), 2, layout, flags, bounds=bounds)


def forget_to_sum_norm_gradients():
    @wrap("mindspeed_adapter.layers.norm:Norm._parameter", reason="A deliberate fault.")
    def unmarked(original, *args):
        parameter = original(*args)
        parameter.sequence_parallel = False
        return parameter


def test_a_wrong_gradient_is_seen():
    found = errors(llama.reference(), 2, SP2, prepare=forget_to_sum_norm_gradients)
    assert found["gradient"][0] > 0.1
    assert "layernorm" in found["gradient"][1]
