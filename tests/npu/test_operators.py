"""The adapter's operators on the lane, and the kernels that a model calls."""

import logging
import re
from collections import Counter
from unittest import mock

import pytest
import torch

from mindspeed_adapter import cli
from mindspeed_adapter.diagnostics import case
from mindspeed_adapter.ops import dispatch, ssd_chunks
from mindspeed_adapter.ops.attention import attention
from mindspeed_adapter.ops.rope import rope
from mindspeed_adapter.ops.swiglu import swiglu
from tests.ops.properties import PROPERTIES
from tests.support import llama, parity
from tests.support.npu import Arguments, calls, run_on_npu
from tests.support.training import words


@pytest.mark.npu
@pytest.mark.parametrize("kernel", PROPERTIES)
def test_operators_match_their_formulas_through_the_kernel(kernel):
    calls.clear()
    PROPERTIES[kernel]()
    assert calls[kernel] > 0


def selftest(scan=None):
    with (
        mock.patch.object(dispatch, "_log_once") as fallback,
        mock.patch.object(case, "_seconds", return_value=1.0),  # The lane's times say nothing.
        mock.patch.object(ssd_chunks.FromStates, "forward", scan or ssd_chunks.FromStates.forward),
    ):
        return cli.main(["selftest", "--seq-length", "32"]), fallback.called


@pytest.mark.parametrize("chip", ["A2", pytest.param("A5", marks=pytest.mark.slow)])
def test_selftest_passes_with_no_fallback(chip):
    outcome = run_on_npu(2, selftest, chip=chip)
    assert outcome.results == [(0, False)] * 2, outcome.log


def add_into_half_precision(ctx, local, states, decay, C):
    """The CPU takes this call, and torch_npu refuses it."""
    ctx.save_for_backward(states, decay, C)
    read = states.bmm(C.mT).view(local.shape)
    return torch.addcmul(local, read, decay.float(), out=read)


def test_selftest_finds_a_call_that_torch_npu_refuses():
    outcome = run_on_npu(1, selftest, add_into_half_precision)
    assert outcome.results == [(1, False)]
    failures = re.findall(r"rank 0: (.*): FAILED: expected dtype Float", outcome.log)
    assert failures == ["ssd_scan in bfloat16", "ssd_scan in float16"]


@pytest.mark.npu
def test_each_mask_reaches_the_kernel_only_in_a_form_that_it_takes():
    x, positions = torch.randn(6, 1, 2, 4).npu(), torch.arange(6).view(1, 1, 1, 6).npu()
    settings = [
        ({}, "SBH", (2048, 2048)),
        ({"window": 2}, "SBH", (2048, 2048)),
        ({"causal": False}, "SBH", None),
        ({"mask": positions > 3}, "TND", (2048, 2048)),
        ({"mask": positions < 2, "causal": False}, "TND", None),
        ({"mask": torch.eye(6).bool()[None, None].npu()}, "SBH", (1, 1, 6, 6)),
    ]
    for options, layout, mask_shape in settings:
        with Arguments(torch.ops.npu.npu_fusion_attention) as spy:
            attention(x, x, x, scale=0.5, **options)
        (call,) = spy.calls
        mask = call.get("atten_mask")
        assert (call["input_layout"], getattr(mask, "shape", None)) == (layout, mask_shape)


@pytest.mark.npu(may_be_slow=True)
def test_outside_the_limits_the_portable_path_runs_and_warns_once():
    wide, x = torch.randn(2, 1, 1, 896).npu(), torch.randn(6, 1, 2, 4).npu()
    left_padding = torch.arange(6).view(1, 1, 1, 6).npu() < 2
    dispatch._log_once.cache_clear()
    calls.clear()
    with mock.patch.object(dispatch.logger, "log") as log:
        for _ in range(2):
            rope(wide, wide.cos(), wide.sin())
            swiglu(torch.ones(0, 4).npu())
            swiglu(torch.ones(1, 4, dtype=torch.float64).npu())
            attention(x, x, x, scale=0.5, mask=left_padding)
    assert not calls
    assert [call.args[0] for call in log.call_args_list] == [logging.WARNING] * 4


def train_in_lane(expected, flags):
    errors, _ = parity.train_and_compare(expected, flags)
    return errors, Counter({name: count for name, count in calls.items() if name in KERNELS})


# Per micro-batch, for four layers and the final norm. RoPE's backward is its forward kernel.
KERNELS = {
    "npu_rms_norm": 1,
    "npu_add_rms_norm": 8,
    "npu_rms_norm_backward": 9,
    "npu_swiglu": 4,
    "npu_swiglu_backward": 4,
    "npu_rotary_mul": 16,
    "npu_fusion_attention": 4,
    "npu_fusion_attention_grad": 4,
    "npu_cross_entropy_loss": 1,
}
RECOMPUTED = {
    "npu_rms_norm": 17,
    "npu_add_rms_norm": 0,
    "npu_swiglu": 8,
    "npu_cross_entropy_loss": 3,
}
CHEAP = "--recompute-norm --recompute-activation-function --loss-chunk-size 48"


@pytest.mark.parametrize(
    ("world_size", "flags", "kernels", "adam_calls"),
    [
        (1, "", KERNELS, 6),
        (2, f"--tensor-model-parallel-size 2 --sequence-parallel {CHEAP}", KERNELS | RECOMPUTED, 6),
        (
            1,
            "--no-use-fused-rmsnorm --no-bias-swiglu-fusion --no-use-fused-adamw",
            {name: n for name, n in KERNELS.items() if "norm" not in name and "glu" not in name},
            0,
        ),
        (
            1,
            "--no-rope-fusion --attention-backend unfused --no-use-fused-cross-entropy",
            {name: n for name, n in KERNELS.items() if "norm" in name or "glu" in name},
            6,
        ),
    ],
    ids=["default", "TP2, recomputed", "three off", "the other three off"],
)
@pytest.mark.ci
def test_a_llama_trains_right_on_exactly_these_kernels(world_size, flags, kernels, adam_calls):
    """The portable path is held to the same reference, within the same bounds."""
    outcome = run_on_npu(world_size, train_in_lane, llama.reference(), words(flags))
    micro_batches = parity.STEPS * parity.GLOBAL_BATCH // parity.MICRO_BATCH
    for (errors, called), log in zip(outcome.results, outcome.cann, strict=True):
        assert all(errors[kind][0] <= bound for kind, bound in parity.FP32.items()), errors
        assert called == Counter({name: count * micro_batches for name, count in kernels.items()})
        assert log.operators["aten._fused_adamw_"] == adam_calls
