"""The adapter's NPU branches, on CPU tensors, through torch_npu's real schemas and autograd."""

import logging
from collections import Counter
from unittest import mock

import pytest
import torch

from mindspeed_adapter import cli
from mindspeed_adapter.ops import dispatch
from mindspeed_adapter.ops.attention import attention
from mindspeed_adapter.ops.rope import rope
from mindspeed_adapter.ops.swiglu import swiglu
from tests.ops.properties import PROPERTIES
from tests.support import llama, parity
from tests.support.npu import calls, count_operators, enter_lane
from tests.support.ranks import run_ranks
from tests.support.training import words

in_lane = pytest.mark.runs_in("npu_lane")


@in_lane
@pytest.mark.parametrize("kernel", PROPERTIES)
def test_operators_match_their_formulas_through_the_kernel(kernel):
    calls.clear()
    PROPERTIES[kernel]()
    assert calls[kernel] > 0


@in_lane
def test_selftest_passes_with_no_fallback():
    with mock.patch.object(dispatch, "_log_once") as fallback:
        assert cli.main(["selftest", "--seq-length", "64"]) == 0
    assert not fallback.called


@in_lane
def test_each_mask_reaches_the_kernel_only_in_a_form_that_it_takes():
    x, positions = torch.randn(6, 1, 2, 4), torch.arange(6).view(1, 1, 1, 6)
    settings = [
        ({}, "SBH", (2048, 2048)),
        ({"window": 2}, "SBH", (2048, 2048)),
        ({"causal": False}, "SBH", None),
        ({"mask": positions > 3}, "TND", (2048, 2048)),
        ({"mask": positions < 2, "causal": False}, "TND", None),
        ({"mask": torch.eye(6).bool()[None, None]}, "SBH", (1, 1, 6, 6)),
    ]
    kernel = torch.ops.npu.npu_fusion_attention
    for options, layout, mask_shape in settings:
        with mock.patch.object(torch.ops.npu, "npu_fusion_attention", wraps=kernel) as spy:
            attention(x, x, x, scale=0.5, **options)
        (call,) = spy.call_args_list
        mask = call.kwargs.get("atten_mask")
        assert (call.kwargs["input_layout"], getattr(mask, "shape", None)) == (layout, mask_shape)


@in_lane
def test_outside_the_limits_the_portable_path_runs_and_warns_once():
    wide, x = torch.randn(2, 1, 1, 896), torch.randn(6, 1, 2, 4)
    left_padding = torch.arange(6).view(1, 1, 1, 6) < 2
    dispatch._log_once.cache_clear()
    calls.clear()
    with mock.patch.object(dispatch.logger, "log") as log:
        for _ in range(2):
            rope(wide, wide.cos(), wide.sin())
            swiglu(torch.ones(0, 4))
            swiglu(torch.ones(1, 4, dtype=torch.float64))
            attention(x, x, x, scale=0.5, mask=left_padding)
    assert not calls
    assert [call.args[0] for call in log.call_args_list] == [logging.WARNING] * 4


def train_in_lane(expected, flags):
    enter_lane()
    with count_operators() as counts:
        errors, _ = parity.train_and_compare(expected, flags)
    return errors, Counter(calls), counts["aten._fused_adamw_"]


# Per micro-batch, for four layers and the final norm. RoPE's backward is its forward kernel.
KERNELS = {
    "npu_rms_norm": 9,
    "npu_rms_norm_backward": 9,
    "npu_swiglu": 4,
    "npu_swiglu_backward": 4,
    "npu_rotary_mul": 16,
    "npu_fusion_attention": 4,
    "npu_fusion_attention_grad": 4,
    "npu_cross_entropy_loss": 1,
}
RECOMPUTED = {"npu_rms_norm": 17, "npu_swiglu": 8, "npu_cross_entropy_loss": 3}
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
def test_a_llama_trains_right_on_exactly_these_kernels(world_size, flags, kernels, adam_calls):
    """The portable path is held to the same reference, within the same bounds."""
    results = run_ranks(world_size, train_in_lane, llama.reference(), words(flags)).results
    micro_batches = parity.STEPS * parity.GLOBAL_BATCH // parity.MICRO_BATCH
    for errors, called, adam in results:
        assert all(errors[kind][0] <= bound for kind, bound in parity.FP32.items()), errors
        assert called == {name: count * micro_batches for name, count in kernels.items()}
        assert adam == adam_calls
