"""The scan, the convolution and the gated norm against their plain formulas, in float64."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated

from benchmarks.storage import StorageTracker
from mindspeed_adapter.diagnostics.mamba import plain_conv, plain_gated_norm, recurrence
from mindspeed_adapter.ops import ssd_chunks
from mindspeed_adapter.ops.causal_conv import causal_conv
from mindspeed_adapter.ops.gated_norm import gated_norm
from mindspeed_adapter.ops.ssd import ssd_scan
from tests.support.npu import count_operators

random = partial(torch.randn, dtype=torch.float64)
small, seeds = st.integers(1, 3), st.integers(0, 2**31)


def values_and_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    seeds = [random(x.shape, generator=generator).to(x.dtype) for x in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, seeds)]


def assert_same(fused, plain, inputs, tolerance=1e-11, dtype=torch.float64):
    found = values_and_gradients(fused, [x.to(dtype) for x in inputs])
    wanted = values_and_gradients(plain, [x.to(dtype).double() for x in inputs])
    for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max() + 1e-12, index


def scan_inputs(length, batch=2, groups=2, repeats=2, width=3, state=4, rate=1.0):
    heads = groups * repeats
    x, dt = random(length, batch, heads, width), random(length, batch, heads).exp()
    B, C = random(2, length, batch, groups, state)
    return [x, dt, -rate * random(heads).exp(), B, C, random(heads)]


@given(
    seed=seeds,
    length=st.integers(1, 80),
    chunk=st.sampled_from([1, 2, 5, 16, 256]),
    sizes=st.tuples(small, small, small, small, small),
    rate=st.sampled_from([1e-3, 1.0, 100.0]),
    has_initial=st.booleans(),
    has_documents=st.booleans(),
    entries=st.sampled_from([1, 2**20]),
)
def test_the_scan_is_the_recurrence(
    seed, length, chunk, sizes, rate, has_initial, has_documents, entries
):
    torch.manual_seed(seed)
    inputs = scan_inputs(length, *sizes, rate)
    inputs += [random(*inputs[0].shape[1:], sizes[-1])] * has_initial
    starts = torch.rand(length) < 0.15 if has_documents else None
    with mock.patch.object(ssd_chunks, "ENTRIES_ON_CPU", entries):
        fused = partial(ssd_scan, chunk=chunk, starts=starts)
        assert_same(fused, partial(recurrence, starts=starts), inputs)


@pytest.mark.parametrize("kind", ["weak after strong", "all strong"])
def test_fp32_decays_are_stable(kind):
    """Differences of running sums would be wrong by 1e-3 here."""
    torch.manual_seed(0)
    inputs = scan_inputs(256, rate=0.02 if kind == "weak after strong" else 20)
    if kind == "weak after strong":
        inputs[1][5], inputs[0][5] = 1e6, 0
        inputs[3][5] = 0
    assert_same(partial(ssd_scan, chunk=128), recurrence, inputs, 1e-5, torch.float32)


def test_the_scan_keeps_no_square_and_has_no_loop_over_tokens():
    def measure(length, chunk):
        inputs = [x.float().requires_grad_() for x in scan_inputs(length, batch=1, width=16)]
        ssd_scan(*inputs, chunk=chunk)  # Makes the constants that every call shares.
        with StorageTracker() as tracker, count_operators() as counts:
            y, _ = ssd_scan(*inputs, chunk=chunk)
        return tracker.live / y.nbytes, counts.total()

    (kept, calls), (_, fewer) = measure(1024, 256), measure(64, 16)
    assert kept < 3  # A matrix of 256 x 256 for each head would add 16.
    assert calls == fewer


@given(seed=seeds, length=st.integers(1, 20), width=st.integers(1, 5), packed=st.booleans())
def test_the_convolution_is_torchs_on_each_document(seed, length, width, packed):
    torch.manual_seed(seed)
    positions = torch.cat([torch.arange(n) for n in torch.randint(1, 7, (length,))])[:length]
    options = {"positions": positions if packed else None}
    inputs = [random(length, 2, 9)[..., 2:7], random(5, width), random(5)]
    assert_same(partial(causal_conv, **options), partial(plain_conv, **options), inputs)


@given(seed=seeds, groups=small, width=st.integers(2, 9))
def test_the_gated_norm_is_mamba2s(seed, groups, width):
    torch.manual_seed(seed)
    inputs = [*random(2, 5, 2, groups * width), random(groups * width)]
    options = {"groups": groups, "eps": 1e-3}
    assert_same(partial(gated_norm, **options), partial(plain_gated_norm, **options), inputs)


def test_the_oracles_gated_norm_has_mamba2s_groups():
    """Some releases of transformers normalise over all channels, whatever the groups."""
    x, gate = torch.randn(2, 5, 12) * torch.arange(1, 13)
    found = Mamba2RMSNormGated(12, group_size=4, eps=1e-5)(x, gate)
    torch.testing.assert_close(found, plain_gated_norm(x, gate, torch.ones(12), 3, 1e-5))
    assert not torch.allclose(found, plain_gated_norm(x, gate, torch.ones(12), 1, 1e-5), atol=0.1)
