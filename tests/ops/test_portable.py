"""The portable operators: their values, and the memory that they do without."""

import logging

import pytest
import torch

from benchmarks.storage import StorageTracker
from mindspeed_adapter.diagnostics import formulas
from mindspeed_adapter.ops import dispatch
from mindspeed_adapter.ops.adamw import adamw_
from mindspeed_adapter.ops.attention import attention
from mindspeed_adapter.ops.swiglu import swiglu
from mindspeed_adapter.parallel.vocab_loss import cross_entropy, linear_cross_entropy
from tests.ops.properties import PROPERTIES, assert_matches, random

ADAM = {"step": 2, "lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.2}


@pytest.mark.parametrize("check", PROPERTIES.values(), ids=lambda check: check.__name__)
def test_matches_the_formula(check):
    check()


def test_adamw_matches_the_formula():
    torch.manual_seed(0)
    state = [[torch.rand(shape) for shape in ((5, 7), (0,), (33,))] for _ in range(4)]
    wanted = [[x.double() for x in tensors] for tensors in state]
    adamw_(*state, **ADAM)
    formulas.adamw_(*wanted, **ADAM)
    torch.testing.assert_close(state, wanted, check_dtype=False, atol=1e-6, rtol=1e-6)


def peak_bytes(function, *inputs):
    with StorageTracker() as tracker:
        function(*(x.requires_grad_() for x in inputs)).sum().backward()
    return tracker.peak


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["causal", "dropout", "window", "padding"])
def test_attention_memory_is_linear(kind, dtype):
    def peak(length):
        padding = torch.arange(length).view(1, 1, 1, -1) > length - 9
        options = {"dropout": {"dropout": 0.1}, "window": {"window": length // 2}}
        options = (options | {"padding": {"mask": padding}}).get(kind, {})
        inputs = [torch.randn(length, 1, heads, 8, dtype=dtype) for heads in (2, 1, 1)]
        return peak_bytes(lambda *qkv: attention(*qkv, scale=1, **options), *inputs)

    assert peak(2048) < 4.5 * peak(512)


def test_the_chunked_loss_never_holds_all_the_logits():
    hidden, weight, labels = torch.randn(2048, 8), torch.randn(1000, 8), torch.zeros(2048).long()
    peak = peak_bytes(lambda *inputs: linear_cross_entropy(*inputs, labels, 64), hidden, weight)
    assert peak < 2048 * 1000 * 4 / 8


def test_a_label_to_be_ignored_gives_a_finite_loss_and_no_gradient():
    logits = torch.randn(2, 5, requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([-100, 3]))
    (loss * torch.tensor([0.0, 1.0])).sum().backward()
    assert loss.isfinite().all() and not logits.grad[0].any()


def test_bad_input_is_named():
    x = torch.ones(3, 2, 1, 4)
    with pytest.raises(ValueError, match="True = hidden"):
        attention(x, x, x, scale=1, mask=torch.ones(2, 3))
    with pytest.raises(ValueError, match="needs causal"):
        attention(x, x, x, scale=1, causal=False, window=1)
    with pytest.raises(ValueError, match="even width"):
        swiglu(torch.ones(3))
    with pytest.raises(ValueError, match="contiguous"):
        adamw_(*([torch.ones(2, 2).T] for _ in range(4)), **ADAM)


def test_the_portable_path_is_logged_once(caplog, capsys):
    dispatch._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "mindspeed_adapter"):
        for _ in range(2):
            swiglu(torch.ones(2))
    assert capsys.readouterr().out.count("swiglu runs its fallback: the device is cpu") == 1


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"causal": False}])
def test_capped_attention_matches_the_formula(options):
    torch.manual_seed(0)
    inputs = [random(70, 2, heads, 8) for heads in (4, 2, 2)]
    assert_matches(attention, formulas.attention, inputs, scale=1, softcap=2, **options)
