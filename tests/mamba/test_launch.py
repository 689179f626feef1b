"""The launcher, its refusals, and the FLOPs that it logs."""

import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.layouts import CP2
from tests.support.ranks import run_ranks
from tests.support.training import TINY, logged_flops, losses, run_launcher, try_each, words

MAMBA = f"""
    {TINY} --mamba-num-groups 1 --mamba-head-dim 8 --mamba-state-dim 4 --hidden-dropout 0
    --normalization RMSNorm --position-embedding-type none
"""
MAIN = "mindspeed_adapter.training.gpt:pretrain_mamba"
CAUSES = {
    "--tensor-model-parallel-size 2": "--mamba-num-groups 1 is not a multiple of",
    "--mamba-num-groups 3": "does not divide the 8 heads",
    "--mamba-head-dim 7": "does not divide the inner width 64",
    "--mamba-chunk-size 0": "--mamba-chunk-size must be at least 1",
    "--hybrid-layer-pattern MG": "has G. The adapter builds M, *, - and E",
    "--hybrid-layer-pattern ME": "and --num-experts need each other",
    "--hybrid-layer-pattern M*M --pipeline-model-parallel-size 2": "3 layers do not divide",
    f"{CP2} --context-parallel-algo megatron_cp_algo": "Pass --context-parallel-algo mamba_cp_algo",
    f"{CP2} --seq-length 15": "Use 12 or 16",
    f"{CP2} --hybrid-layer-pattern M* --num-attention-heads 1": "Use 2 heads, or fewer ranks",
    "--spec mindspeed_adapter.specs.llama_spec layer_spec --hybrid-layer-pattern M": "needs --spec",
    "--num-layers-per-virtual-pipeline-stage 3": "2 layers do not divide into the virtual stages",
    "--position-embedding-type mrope": "is none, rope or learned_absolute",
    "--mtp-num-layers 1": "no multi-token prediction",
    "--position-embedding-type rope --use-rope-scaling": "has no RoPE scaling",
    "--reset-attention-mask --no-use-flash-attn": "Mamba finds documents",
    "--mamba-training-ssm-states-dtype bf16": "always summed in fp32",
}


def launch(ranks, *flags):
    return run_ranks(ranks, run_launcher, words(MAMBA, *flags), MAIN).log


def test_bad_flags_are_named(data_flags):
    common = words(MAMBA, data_flags, "--is-hybrid-model")
    for messages in run_ranks(2, try_each, common, list(map(words, CAUSES))).results:
        for cause, (_, message) in zip(CAUSES.values(), messages, strict=True):
            assert cause in message


def test_a_packed_hybrid_trains_alike_on_any_layout_and_resumes(data_flags, tmp_path):
    flags = words(data_flags, "--hybrid-layer-pattern M*-M --reset-attention-mask --train-iters 4")
    flags += words("--attention-dropout 0 --use-distributed-optimizer --save-interval 2")
    flags += words("--dist-ckpt-optim-fully-reshardable")
    first = losses(launch(1, flags, "--save", tmp_path))
    assert first[4] < first[1] - 0.1
    other = launch(4, flags, CP2, "--pipeline-model-parallel-size 2 --ckpt-step 2 --load", tmp_path)
    assert losses(other) == pytest.approx({3: first[3], 4: first[4]}, abs=1e-4)


def counted_and_logged_flops(flags):
    """For one step's products with weights. The scan's have no side of the hidden size."""

    def with_weights(left, right, **_):
        return 2 * left[0] * right.numel() * (32 in right)

    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.mm: with_weights}
    ) as counter:
        logged = logged_flops(flags, MAIN)
    products = {str(op): n for op, n in counter.get_flop_counts()["Global"].items()}
    return products["aten.mm"], logged


@pytest.mark.parametrize(
    ("flags", "inner"),
    [
        ("--mamba-expand 3", 96),
        ("--spec mindspeed_llm.tasks.models.spec.mamba_spec layer_spec", 32),
        ("--mamba-num-heads 5", 40),
    ],
)
@pytest.mark.releases
def test_logged_flops_follow_the_inner_width(data_flags, flags, inner):
    flags = words(MAMBA, data_flags, flags, "--train-iters 1 --log-throughput --mamba-chunk-size 5")
    flags.append("--no-gradient-accumulation-fusion")  # torch counts no `addmm_`.
    outcome = run_ranks(1, counted_and_logged_flops, flags)
    products, logged = outcome.results[0]
    scan = 3 * 7 * (4 * 16) * inner * 4 * 2  # Upstream's count: tokens, width, state, layers.
    assert logged == products + scan
    assert re.search(r"throughput per GPU \(TFLOP/s/GPU\): \d", outcome.log)
