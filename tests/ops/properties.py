"""Seeded properties of each operator, run on the portable path and on the NPU lane alike."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_adapter.diagnostics import formulas
from mindspeed_adapter.ops.attention import attention
from mindspeed_adapter.ops.rms_norm import rms_norm
from mindspeed_adapter.ops.rope import rope
from mindspeed_adapter.ops.swiglu import swiglu
from mindspeed_adapter.parallel.vocab_loss import cross_entropy, linear_cross_entropy
from tests.support.device import on_device

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
small = st.integers(1, 4)


def random(*shape):
    """Not contiguous, as a slice of a fused projection is not."""
    return torch.randn(*shape[:-1], shape[-1] + 1)[..., 1:]


def assert_matches(fused, plain, inputs, **options):
    """The output and every gradient in fp32, against the formula in float64."""
    ours = [x.detach().requires_grad_() for x in inputs]
    theirs = [x.detach().double().requires_grad_() for x in inputs]
    found, wanted = on_device(fused)(*ours, **options), plain(*theirs, **options)
    grad = random(*wanted.shape)
    found = [found, *torch.autograd.grad(found, ours, grad)]
    wanted = [wanted, *torch.autograd.grad(wanted, theirs, grad.double())]
    torch.testing.assert_close(found, [x.float() for x in wanted], atol=2e-5, rtol=2e-5)


@seeded
@given(st.lists(st.integers(0, 5), max_size=3), st.integers(2, 33))
def rms_norm_matches(rows, width):
    torch.manual_seed(0)
    assert_matches(rms_norm, formulas.rms_norm, [random(*rows, width), random(width)], eps=1e-2)


@seeded
@given(st.lists(st.integers(0, 5), max_size=3), st.integers(1, 33))
def swiglu_matches(rows, width):
    torch.manual_seed(0)
    assert_matches(swiglu, formulas.swiglu, [4 * random(*rows, 2 * width)])


@seeded
@given(small, small, small, small, st.integers(0, 3), st.booleans(), st.booleans())
def rope_matches(length, batch, heads, pairs, unrotated, interleaved, per_sample):
    torch.manual_seed(0)
    half = 3 * torch.randn(length, batch if per_sample else 1, 1, pairs)
    angles = half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 1, 1, 2)
    x = random(length, batch, heads, 2 * pairs + unrotated)
    tables = {"cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved}
    assert_matches(rope, formulas.rope, [x], **tables)


def make_mask(kind, batch, heads, queries, keys):
    lengths = torch.randint(1, keys + 1, (batch, 1, 1, 1))
    return {
        "none": None,
        "right padding": torch.arange(keys) >= lengths,
        "left padding": torch.arange(keys) < keys - lengths,
        "holes": torch.rand(1, 1, 1, keys) < 0.5,
        "shared": torch.rand(1, 1, queries, keys) < 0.5,
        "per sample": torch.rand(batch, 1, queries, keys) < 0.9,
        "per head": torch.rand(1, heads, queries, keys) < 0.5,
    }[kind]


@settings(seeded, max_examples=200)
@given(
    queries=st.sampled_from([1, 2, 7, 64, 65, 150]),
    cached=st.sampled_from([0, 0, 0, 3, 70, -1]),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(1, 3)),
    value_width=st.sampled_from([8, 8, 4, 12]),
    reach=st.sampled_from(["all", "causal", "causal", 0, 5, 80]),
    kind=st.sampled_from(
        [
            "none",
            "none",
            "right padding",
            "left padding",
            "holes",
            "shared",
            "per sample",
            "per head",
        ]
    ),
)
def attention_matches(queries, cached, shape, value_width, reach, kind):
    torch.manual_seed(0)
    (batch, groups, repeat), keys = shape, max(1, queries + cached)
    query = random(queries, batch, groups * repeat, 8)
    key, value = random(keys, batch, groups, 8), random(keys, batch, groups, value_width)
    options = {
        "scale": 0.4,
        "causal": reach != "all",
        "window": reach if isinstance(reach, int) else None,
        "mask": make_mask(kind, batch, groups * repeat, queries, keys),
    }
    assert_matches(attention, formulas.attention, [query, key, value], **options)


def dropout_matches_the_formula_under_its_own_mask():
    """With V the identity, the output is the dropped probabilities, which shows the mask."""
    torch.manual_seed(0)
    length, rate = 70, 0.3
    query, key, value = (random(length, 2, heads, length) for heads in (4, 2, 2))
    identity = torch.eye(length)[:, None, None].expand(-1, 2, 2, -1)

    def fused(*inputs):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            return attention(*inputs, scale=0.1, dropout=rate)

    kept = on_device(fused)(query, key, identity) > 0  # [Sq, B, N, Sk]
    visible = formulas.attention(query, key, identity, scale=0.1) > 0
    assert abs(kept.sum() / visible.sum() - (1 - rate)) < 0.02
    assert not kept[:, 0, 0].equal(kept[:, 0, 1]) and not kept[:, 0].equal(kept[:, 1])

    def plain(query, key, value):
        weights = formulas.attention(query, key, identity.double(), scale=0.1) * kept / (1 - rate)
        return torch.einsum("qbnk,kbnd->qbnd", weights, value.repeat_interleave(2, 2))

    assert_matches(fused, plain, [query, key, value])
    dropping = on_device(attention)
    first, second = (dropping(query, key, value, scale=0.1, dropout=rate) for _ in range(2))
    assert not first.equal(second)


@seeded
@given(st.integers(1, 9), small, st.integers(1, 20), st.integers(1, 40))
def losses_match(length, batch, vocab, chunk):
    torch.manual_seed(0)
    labels = torch.randint(vocab, (length, batch))
    # Large logits: a plain exponential of them would overflow.
    logits = 100 + 5 * random(length, batch, vocab)
    assert_matches(cross_entropy, formulas.cross_entropy, [logits], labels=labels)
    inputs = [random(length, batch, 6), random(vocab, 6)]
    plain = formulas.linear_cross_entropy
    assert_matches(linear_cross_entropy, plain, inputs, labels=labels, chunk=chunk)
    assert_matches(linear_cross_entropy, plain, inputs, labels=labels, chunk=chunk, softcap=1.5)


PROPERTIES = {
    "npu_rms_norm": rms_norm_matches,
    "npu_swiglu": swiglu_matches,
    "npu_rotary_mul": rope_matches,
    "npu_fusion_attention": attention_matches,
    "npu_fusion_attention_grad": dropout_matches_the_formula_under_its_own_mask,
    "npu_cross_entropy_loss": losses_match,
}
