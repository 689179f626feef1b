"""Every linear layer of a launch has MXFP8's three products, and only those that should."""

import re

import pytest

from mindspeed_adapter.ops.mxfp8 import E4M3, E5M2, Recipe
from mindspeed_adapter.patches.releases import megatron_version
from tests.hf.models import NO_TEXT, RUN, save_model
from tests.mxfp8 import audit
from tests.npu.jobs import COMMON, DEEPSEEK, DELTA, LLAMA, MAMBA, MOE, SPARSE, V4
from tests.schedules.test_launch import figures
from tests.support import deepseek
from tests.support.layouts import (
    BOTH,
    CP2,
    EP2,
    FULL,
    INTERLEAVED,
    OVERLAPS,
    PP2,
    SELECTIVE,
    SHARED,
    SP2,
    TP2,
)
from tests.support.npu import run_on_npu
from tests.support.ranks import run_ranks
from tests.support.training import pretrain, words

MXFP8 = "--fp8-format e4m3 --fp8-recipe mxfp8 --transformer-impl transformer_engine"
# No width and no count of tokens is a multiple of 32, and most are above it.
SIZES = """
    --hidden-size 40 --ffn-hidden-size 76 --seq-length 20 --max-position-embeddings 20 --lr 3e-2
"""
REUSE = "--fp8-reuse-quantized-weight"
UNFUSED = "--no-gradient-accumulation-fusion"
CHEAP = "--recompute-norm --recompute-activation-function"
DUALPIPEV = f"""
    {PP2} --schedules-method dualpipev --dualpipev-dw-detach --moe-fb-overlap --moe-grouped-gemm
    --num-layers 4 --global-batch-size 16
"""
LONGCAT = """
    --spec mindspeed_llm.tasks.models.spec.longcat_spec layer_spec --num-zero-experts 4
    --num-layers 1 --q-lora-rank 36 --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 36
    --moe-router-load-balancing-type none --moe-token-dispatcher-type alltoall
"""
# Relative, by norm. An unquantised product is off by 3% to 5%.
FP32_BOUND, BF16_BOUND = 1e-5, 6e-3
SINCE_0_20 = pytest.mark.skipif(megatron_version() < "0.20", reason="The flag is newer.")


def job(name, ranks, flags, unquantized="^$", marks=()):
    return pytest.param(ranks, flags, unquantized, id=name, marks=marks)


def assert_audited(run, ranks, flags, unquantized, bound, **options):
    flags = words(flags, MXFP8)
    recipe = Recipe(E4M3, "--no-fp8-wgrad" not in flags)
    if "hybrid" in flags:
        flags, recipe = [*flags, "--fp8-format", "hybrid"], recipe._replace(gradient=E5M2)
    outcome = run(ranks, audit.record, flags, **options)
    errors = audit.errors(
        outcome.results, lambda x: None if re.search(f"output_layer|{unquantized}", x) else recipe
    )
    assert {kind for _, kind in errors} >= {"out", "grad_x"}
    assert not {where: error for where, error in errors.items() if error > bound}
    return outcome


@pytest.mark.parametrize(
    ("ranks", "flags", "unquantized"),
    [
        job(
            "one rank",
            1,
            f"{DEEPSEEK} --mtp-num-layers 1 {REUSE} {FULL}",
            marks=pytest.mark.releases,
        ),
        job("TP", 2, f"{LLAMA} {TP2} {UNFUSED} --no-fp8-wgrad"),
        job("SP", 2, f"{DEEPSEEK} {SP2} {UNFUSED} --mla-mm-split {REUSE} {CHEAP}"),
        job("chunks", 2, f"{LLAMA} {SP2} --use-ascend-coc --fp8-format hybrid {REUSE}"),
        job("EP", 2, f"{MOE} {BOTH} --moe-alltoall-overlap-comm --moe-grouped-gemm {REUSE}"),
        job("sequential", 2, f"{MOE} {EP2} --no-moe-grouped-gemm {SELECTIVE} moe layernorm"),
        job("no experts", 1, f"{DEEPSEEK} --no-use-gmm-fp8", r"\.experts"),
        job(
            "first and last",
            2,
            f"{LLAMA} {INTERLEAVED} --num-layers 4 --first-last-layers-bf16 {REUSE} "
            "--num-layers-at-end-in-bf16 2",
            r"layers\.[023]",
        ),
        job(
            "first and last of the real layers",
            2,
            f"{LLAMA} {PP2} --num-layers 6 --noop-layers 0,5 --first-last-layers-bf16",
            r"layers\.[03]",
        ),
        job(
            "split experts",
            2,
            f"{DEEPSEEK} {SP2} --expert-tensor-parallel-size 2 {SHARED} "
            f"--moe-token-dispatcher-type alltoall --moe-grouped-gemm {REUSE}",
        ),
        job("MTP", 1, f"{DEEPSEEK} --mtp-num-layers 1 --keep-mtp-in-bf16", "mtp", SINCE_0_20),
        job("DualPipeV", 4, f"{DEEPSEEK} {EP2} {DUALPIPEV} {REUSE}"),
        job("LongCat", 1, f"{deepseek.FLAGS} {LONGCAT}", marks=pytest.mark.slow),
        job("Mamba", 1, f"{MAMBA} --num-layers 3 --hybrid-layer-pattern M*-"),
        job("delta net", 2, f"{LLAMA} {DELTA} {CP2}", marks=pytest.mark.slow),
        job("sparse", 1, f"{DEEPSEEK} {SPARSE} --indexer-loss-coeff 1", "kv_up_proj"),
        job("V4", 1, f"{DEEPSEEK} {V4} --mtp-num-layers 1", "compressor|weights_proj"),
    ],
)
def test_each_product_matches_the_formula(ranks, flags, unquantized, data_flags):
    assert_audited(
        run_ranks, ranks, words(COMMON, data_flags, flags, SIZES), unquantized, FP32_BOUND
    )


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", ["", UNFUSED], ids=["fused", "unfused"])
def test_overlapping_the_reduction_changes_nothing(accumulation, data_flags):
    """The audit reads gradients before they are reduced, so it cannot see this case."""
    flags = words(COMMON, data_flags, DEEPSEEK, SIZES, MXFP8, REUSE, accumulation)
    plain, overlapped = (
        figures(pretrain(2, flags, "--train-iters 3 --use-distributed-optimizer", more))
        for more in ("", OVERLAPS)
    )
    assert len(plain) >= 6 and overlapped == pytest.approx(plain, rel=2e-5)


def test_lora_has_a_quantised_base(data_flags, tmp_path):
    """One step, in which B is still 0. Some frozen layers have no adapter."""
    flags = f"{SP2} {NO_TEXT} --lora-target-modules linear_qkv linear_fc2 --seq-length 16"
    flags = words(RUN, data_flags, flags, "--hf-model", save_model(tmp_path))
    assert_audited(run_ranks, 2, flags, "^$", FP32_BOUND)


@pytest.mark.parametrize(
    ("chip", "flags"),
    [
        ("A5", f"{DEEPSEEK} {BOTH} --moe-alltoall-overlap-comm --use-ascend-mc2 {REUSE}"),
        ("A5", f"{MOE} {EP2} {UNFUSED} {FULL} --fp8-format hybrid"),
        pytest.param("A2", f"{DEEPSEEK} {BOTH}", marks=pytest.mark.slow),
    ],
    ids=["A5, accumulated", "A5", "A2"],
)
def test_each_product_matches_the_formula_on_the_lane(chip, flags, data_flags):
    flags = words(COMMON, data_flags, flags, SIZES, "--bf16 --moe-grouped-gemm")
    outcome = assert_audited(run_on_npu, 2, flags, "^$", BF16_BOUND, chip=chip)
    is_emulated = "MXFP8 runs its fallback" in outcome.log
    assert is_emulated == (chip == "A2") != ("npu.npu_quant_matmul" in outcome.cann[0].operators)
