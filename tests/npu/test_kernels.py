"""The CPU kernels behind torch_npu's schemas, against plain formulas and at their limits."""

import sys
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.npu import LimitError, calls, count_operators, load_cpu_kernels, prepare, stubs

npu = torch.ops.npu
in_lane = pytest.mark.runs_in("npu_lane")
SCALE = 0.3


def randn(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(actual, expected, inputs):
    dy = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, inputs, dy), torch.autograd.grad(expected, inputs, dy))


def causal(size):
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def band(rows, columns, first, last):
    """True outside diagonals `first` to `last`."""
    return ~torch.ones(rows, columns, dtype=torch.bool).triu(first).tril(last)


def plain_attention(q, k, v, hidden=None):
    """q [..., N, Sq, D], k and v [..., Nkv, Skv, D]."""
    visible = None if hidden is None else ~hidden
    return F.scaled_dot_product_attention(q, k, v, visible, scale=SCALE, enable_gqa=True)


def qkv(rows=5, columns=7):
    return randn((2, 4, rows, 8), (2, 2, columns, 8), (2, 2, columns, 6))


@in_lane
@pytest.mark.parametrize("shape", [(3, 8), (2, 3, 8), (0, 8)])
def test_rms_norm(shape):
    x, gamma = randn(shape, (8,))
    y, rstd = npu.npu_rms_norm(x, gamma, 0.1)
    assert_close(rstd, (x.square().mean(-1, keepdim=True) + 0.1) ** -0.5)
    assert_same_with_gradients(y, F.rms_norm(x, (8,), gamma, 0.1), (x, gamma))


@in_lane
@pytest.mark.parametrize("dim", [-1, 0])
def test_swiglu(dim):
    (x,) = randn((4, 3, 8))
    gate, up = x.chunk(2, dim)
    assert_same_with_gradients(npu.npu_swiglu(x, dim), F.silu(gate) * up, x)


@in_lane
@pytest.mark.parametrize("mode", ["half", "interleave"])
@pytest.mark.parametrize("shapes", [[(5, 2, 3, 8), (5, 1, 1, 4)], [(5, 3, 8), (5, 1, 4)]])
def test_rotary_is_a_complex_rotation(mode, shapes):
    x, angle = randn(*shapes)
    axis, pairs = (-2, (2, 4)) if mode == "half" else (-1, (4, 2))
    turned = torch.complex(*x.unflatten(-1, pairs).unbind(axis)) * (1j * angle).exp()
    expected = torch.stack([turned.real, turned.imag], axis).flatten(-2)
    table = torch.stack([angle, angle], axis).flatten(-2)
    actual = npu.npu_rotary_mul(x, table.cos(), table.sin(), mode)
    assert_same_with_gradients(actual, expected, (x, angle))


@in_lane
@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
def test_attention_layouts(layout):
    arrange = {
        "BNSD": lambda x: x,
        "BSND": lambda x: x.transpose(1, 2),
        "BSH": lambda x: x.transpose(1, 2).flatten(2),
        "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    }[layout]
    q, k, v = inputs = qkv()
    out, maximum, total, *_ = npu.npu_fusion_attention(
        *map(arrange, inputs), 4, layout, scale=SCALE
    )
    lse = (SCALE * q @ k.repeat_interleave(2, 1).mT).logsumexp(-1, keepdim=True)
    assert_close(maximum + total.log(), lse.expand(2, 4, 5, 8))
    assert_same_with_gradients(out, arrange(plain_attention(q, k, v)), inputs)


@in_lane
@pytest.mark.parametrize(
    ("mode", "columns", "window", "diagonals"),
    [
        (0, 7, (1, 2), (-1, 2)),
        (1, 7, (0, 0), (-2, 1)),
        (2, 7, (0, 0), (-9, 0)),
        (3, 7, (0, 0), (-9, 2)),
        (3, 3, (0, 0), (-9, -2)),
        (4, 7, (1, 0), (1, 2)),
        (4, 7, (3, -1), (-1, 1)),
    ],
)
def test_attention_sparse_modes(mode, columns, window, diagonals):
    inputs, hidden = qkv(5, columns), band(5, columns, *diagonals)
    out, *_ = npu.npu_fusion_attention(
        *inputs,
        4,
        "BNSD",
        atten_mask=hidden.byte() if mode < 2 else causal(2048),
        scale=SCALE,
        sparse_mode=mode,
        pre_tockens=window[0],
        next_tockens=window[1],
    )
    assert_same_with_gradients(out, plain_attention(*inputs, hidden), inputs)


@in_lane
@pytest.mark.parametrize("heads", [1, 4])
def test_attention_with_a_mask_per_sample_and_a_hidden_row(heads):
    inputs = qkv()
    hidden = torch.rand(2, heads, 5, 7) < 0.3
    hidden[1, :, 2] = True
    out, maximum, *_ = npu.npu_fusion_attention(
        *inputs, 4, "BNSD", atten_mask=hidden, scale=SCALE, sparse_mode=1, inner_precise=2
    )
    assert maximum[1, :, 2].isnan().all()
    assert_same_with_gradients(out, plain_attention(*inputs, hidden), inputs)


@in_lane
@pytest.mark.parametrize("softmax_layout", ["", "TND"])
@pytest.mark.parametrize(("mode", "mask_size"), [(1, 4), (2, 2048)])
def test_packed_attention(softmax_layout, mode, mask_size):
    inputs, ends = randn((7, 4, 8), (7, 2, 8), (7, 2, 6)), [3, 3, 7]
    out, maximum, *_ = npu.npu_fusion_attention(
        *inputs,
        4,
        "TND",
        atten_mask=causal(mask_size),
        scale=SCALE,
        sparse_mode=mode,
        actual_seq_qlen=ends,
        actual_seq_kvlen=ends,
        softmax_layout=softmax_layout,
    )
    q, k, v = (x.transpose(0, 1) for x in inputs)
    hidden = ~torch.block_diag(~causal(3), ~causal(4))
    scores = (SCALE * q @ k.repeat_interleave(2, 0).mT).masked_fill(hidden, -torch.inf)
    head_major = [scores[:, start:end].amax(-1).flatten() for start, end in pairwise([0, *ends])]
    expected = scores.amax(-1).T if softmax_layout else torch.cat(head_major).view(7, 4)
    assert_close(maximum[..., 0], expected)
    assert_same_with_gradients(out, plain_attention(q, k, v, hidden).transpose(0, 1), inputs)


@in_lane
def test_attention_backward_uses_the_statistics_it_is_given():
    """With a whole row's statistics, blocks of keys give shares of its gradient, as in a ring."""
    q, k, v = inputs = qkv()
    out, maximum, total, *_ = npu.npu_fusion_attention(*inputs, 4, "BNSD", scale=SCALE)
    dy = torch.randn_like(out)
    saved = {
        "softmax_max": maximum,
        "softmax_sum": total,
        "attention_in": out,
        "scale_value": SCALE,
    }
    shares = [
        npu.npu_fusion_attention_grad(q, *block, dy, 4, "BNSD", **saved)[:3]
        for block in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    ]
    dq, dk, dv = zip(*shares, strict=True)
    expected = torch.autograd.grad(plain_attention(*inputs), inputs, dy)
    assert_close((sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)), expected)


@in_lane
def test_attention_dropout_replays_in_backward_and_from_the_rng_state():
    q, k = randn((2, 4, 16, 16), (2, 4, 16, 16))
    # With V as the identity, the output is the matrix of dropped probabilities.
    v = torch.eye(16).repeat(2, 4, 1, 1).requires_grad_()

    def attend():
        return npu.npu_fusion_attention(q, k, v, 4, "BNSD", scale=SCALE, keep_prob=0.75)[0]

    with torch.random.fork_rng():
        out = attend()
    assert torch.equal(attend(), out)
    assert not torch.equal(attend(), out)
    kept = out != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.05)
    expected = ((SCALE * q @ k.mT).softmax(-1) * kept / 0.75) @ v
    assert_same_with_gradients(out, expected, (q, k, v))


def four_operators(x, gamma):
    """x [S, B, 16], gamma [16] -> [S, B, 8]."""
    table = torch.zeros(len(x), 1, 8, dtype=x.dtype)
    x = npu.npu_rotary_mul(npu.npu_swiglu(npu.npu_rms_norm(x, gamma)[0]), table + 1, table)
    return npu.npu_fusion_attention(x, x, x, 2, "SBH", scale=SCALE)[0]


@in_lane
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_dtype(dtype):
    x, gamma = randn((5, 2, 16), (16,))
    out = four_operators(x.to(dtype), gamma)
    assert out.dtype == dtype
    assert_close(out.float(), four_operators(x, gamma), atol=0.05, rtol=0.05)


@in_lane
def test_a_kernel_counts_as_one_operator():
    inputs = randn((5, 2, 16), (16,))
    calls.clear()
    with count_operators(views=False) as counts:
        torch.autograd.grad(four_operators(*inputs), inputs, torch.ones(5, 2, 8))
    assert list(calls.values()) == [1] * 8
    # What remains builds the tables and dy, and sums the gradients of q, k and v.
    around = {"aten.zeros": 1, "aten.ones": 1, "aten.add": 3}
    assert counts == {f"npu.{name}": 1 for name in calls} | around


@in_lane
def test_an_operator_without_a_derivative_does_not_gain_one():
    dy, x = randn((2, 4), (2, 8))
    with pytest.warns(UserWarning, match="autograd kernel was not registered"):
        npu.npu_swiglu_backward(dy, x).sum().backward()
    assert x.grad is None


def z(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def rotary(shape, table, mode="half"):
    table = z(*table) if isinstance(table, tuple) else table
    return npu.npu_rotary_mul(z(*shape), table, table, mode)


def attention(q=(1, 2, 4, 8), k=None, v=None, heads=2, layout="BNSD", **options):
    k = k or q
    tensors = {"query": z(*q), "key": z(*k), "value": z(*(v or k)), "scale": SCALE}
    return npu.npu_fusion_attention(head_num=heads, input_layout=layout, **tensors | options)


def packed(ends, tokens=4, **options):
    lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    return attention((tokens, 2, 8), layout="TND", **lengths | options)


def attention_grad(**options):
    x, statistic = z(1, 2, 4, 8), torch.ones(1, 2, 4, 8)
    saved = {
        "softmax_max": statistic,
        "softmax_sum": statistic,
        "attention_in": x,
        "scale_value": SCALE,
    }
    return npu.npu_fusion_attention_grad(x, x, x, x, 2, "BNSD", **saved | options)


# Each key is the expected message, after a label that keeps it unique.
BEYOND_LIMITS = {
    "norm: not torch.float64": lambda: npu.npu_rms_norm(z(2, 8).double(), z(8)),
    "norm 1D: 2 to 8 dimensions": lambda: npu.npu_rms_norm(z(8), z(8)),
    "norm 9D: 2 to 8 dimensions": lambda: npu.npu_rms_norm(z(*[1] * 9), z(1)),
    "norm: gamma must be fp32": lambda: npu.npu_rms_norm(z(2, 8), z(8).half()),
    "norm: trailing shape": lambda: npu.npu_rms_norm(z(2, 8), z(1)),
    "norm: dy must": lambda: npu.npu_rms_norm_backward(z(8), z(2, 8), z(8), z(2, 1)),
    "norm: rstd must": lambda: npu.npu_rms_norm_backward(z(2, 8), z(2, 8), z(8), z(2)),
    "swiglu: not torch.float64": lambda: npu.npu_swiglu(z(8).double()),
    "swiglu: 1 to 8 dimensions": lambda: npu.npu_swiglu(z(*[2] * 9)),
    "swiglu: empty": lambda: npu.npu_swiglu(z(0, 8)),
    "swiglu: contiguous": lambda: npu.npu_swiglu(z(4, 8).T),
    "swiglu: even": lambda: npu.npu_swiglu(z(2, 7)),
    "swiglu: like the output": lambda: npu.npu_swiglu_backward(z(2, 8), z(2, 8)),
    "rotary: not torch.float64": lambda: rotary((4, 2, 8), z(4, 1, 8).double()),
    "rotary: half or interleave": lambda: rotary((4, 2, 8), (4, 1, 8), "quarter"),
    "rotary: 3 or 4 dimensions": lambda: rotary((4, 8), (4, 8)),
    "rotary: empty": lambda: rotary((0, 2, 8), (0, 1, 8)),
    "rotary odd: D must": lambda: rotary((4, 2, 7), (4, 1, 7)),
    "rotary wide: D must": lambda: rotary((4, 2, 896), (4, 1, 896)),
    "rotary: one shape": lambda: npu.npu_rotary_mul(z(4, 2, 8), z(4, 1, 8), z(4, 2, 8)),
    "rotary: must lie in": lambda: rotary((4, 2, 8), z(4, 1, 8) + 1.1),
    "rotary rank: broadcast": lambda: rotary((4, 3, 2, 8), (4, 1, 8)),
    "rotary per sample: broadcast": lambda: rotary((4, 3, 2, 8), (4, 3, 1, 8), "interleave"),
    "rotary: B and N": lambda: rotary((4, 1000, 2, 8), (4, 1, 1, 8)),
    "rotary: N must be below": lambda: rotary((4, 40, 25, 8), (4, 1, 1, 8), "interleave"),
    "rotary: to train": lambda: rotary((4, 40, 26, 8), z(4, 1, 1, 8).requires_grad_()),
    "rotary: grad must": lambda: npu.npu_rotary_mul_backward(z(8), *[z(4, 2, 8)] * 3),
    "attention: unknown layout": lambda: attention(layout="SBND"),
    "attention: rank": lambda: attention(layout="SBH"),
    "attention: not torch.float64": lambda: attention(query=z(1, 2, 4, 8).double()),
    "attention: one dtype": lambda: attention(query=z(1, 2, 4, 8).half()),
    "attention: empty": lambda: attention((1, 2, 0, 8)),
    "attention: 1 to 256": lambda: attention((1, 257, 1, 8), heads=257),
    "attention: head count must match": lambda: attention(heads=4),
    "attention: H must": lambda: attention((4, 1, 7), layout="SBH"),
    "attention: multiple of key heads": lambda: attention(k=(1, 3, 4, 8)),
    "attention: one batch size": lambda: attention(k=(2, 2, 4, 8)),
    "attention: only in D": lambda: attention(v=(1, 2, 5, 8)),
    "attention Dq: head widths": lambda: attention((1, 2, 4, 769)),
    "attention Dk: head widths": lambda: attention(k=(1, 2, 4, 4)),
    "attention Dv: head widths": lambda: attention(v=(1, 2, 4, 16)),
    "attention: at most 1M": lambda: attention((1, 1, 2**20 + 1, 1), (1, 1, 1, 1), heads=1),
    "attention: at most 2M": lambda: attention((2**21 + 1, 1, 1, 1), heads=1),
    "attention: scale": lambda: attention(scale=1.0),
    "attention zero: keep_prob": lambda: attention(keep_prob=0.0),
    "attention high: keep_prob": lambda: attention(keep_prob=1.1),
    "attention: inner_precise must": lambda: attention(inner_precise=3),
    "attention: padding_mask": lambda: attention(padding_mask=causal(4)),
    "attention: TND only": lambda: attention(actual_seq_qlen=[4]),
    "mask: 0 to 8": lambda: attention(sparse_mode=99),
    "mask mode: ignored without": lambda: attention(sparse_mode=2),
    "mask window: ignored without": lambda: attention(next_tockens=0),
    "mask: bool or uint8": lambda: attention(atten_mask=causal(4).float()),
    "mask: shape must": lambda: attention(atten_mask=z(1, 1, 1, 4).bool()),
    "mask: outside the token window": lambda: attention(atten_mask=causal(4), pre_tockens=1),
    "mask: True means hidden": lambda: attention(atten_mask=~causal(4)),
    "mask size: 2048x2048": lambda: attention(atten_mask=causal(4), sparse_mode=2),
    "mask polarity: 2048x2048": lambda: attention(atten_mask=~causal(2048), sparse_mode=3),
    "mask: window must not be empty": lambda: attention(
        atten_mask=causal(2048), sparse_mode=4, pre_tockens=0, next_tockens=-1
    ),
    "packed: TND needs": lambda: packed(None),
    "packed zero: cumulative": lambda: packed([0, 2, 4]),
    "packed lengths: cumulative": lambda: packed([2, 2]),
    "packed order: cumulative": lambda: packed([3, 2, 4]),
    "packed: 1024 sequences": lambda: packed(list(range(1, 1026)), 1025),
    "packed: shape must": lambda: packed([2, 4], atten_mask=causal(4)),
    "packed: TND does not": lambda: packed([4], atten_mask=~causal(4), inner_precise=2),
    "packed: empty or TND": lambda: packed([4], softmax_layout="NTD"),
    "grad: scale": lambda: attention_grad(scale_value=1.0),
    "grad: like the output": lambda: attention_grad(attention_in=None),
    "grad: must be fp32": lambda: attention_grad(softmax_max=z(1, 2, 4, 1)),
    "grad: lanes": lambda: attention_grad(softmax_max=torch.rand(1, 2, 4, 8)),
    "grad: numels": lambda: attention_grad(keep_prob=0.5),
}


@in_lane
@pytest.mark.parametrize("case", BEYOND_LIMITS)
def test_limit_is_enforced(case):
    with pytest.raises(LimitError, match=case.partition(": ")[2]):
        BEYOND_LIMITS[case]()


@in_lane
def test_options_that_are_not_modelled_are_not_ignored():
    for options in ({"pse": z(1, 2, 4, 4)}, {"sink": z(2)}, {"sparse_mode": 6}):
        with pytest.raises(NotImplementedError):
            attention(**options)
    with pytest.raises(NotImplementedError):
        npu.npu_rotary_mul(*[z(4, 2, 8)] * 3, rotate=torch.eye(8))


@in_lane
def test_torch_still_trains_on_cpu():
    import torch_npu

    assert not torch.npu.is_available()
    (x,) = randn((2, 8))
    start = x.detach().clone()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        checkpoint(torch_npu.npu_swiglu, x, use_reentrant=True).sum().backward()
        dist.all_reduce(x.grad)
        dist.barrier()
    finally:
        dist.destroy_process_group()
    torch.optim.SGD([x], lr=1).step()
    assert_close(x, start - x.grad)


@in_lane
def test_loading_twice_is_refused():
    with pytest.raises(RuntimeError, match="fresh process"):
        load_cpu_kernels()


def swiglu(x):
    return npu.npu_swiglu(x)


def test_results_and_failures_come_back_without_torch_npu(npu_lane):
    x = torch.randn(2, 8)
    assert_close(npu_lane(swiglu, x), F.silu(x[:, :4]) * x[:, 4:])
    with pytest.raises(LimitError, match="even"):
        npu_lane(swiglu, z(3))
    with pytest.raises(AssertionError, match="on purpose"):
        npu_lane(fail)
    assert "torch_npu" not in sys.modules


def fail():
    pytest.fail("on purpose")


def test_a_missing_compiler_is_explained_and_needed_only_once(tmp_path, monkeypatch):
    site = prepare()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert prepare() == site
    with pytest.raises(RuntimeError, match=r"Install a C\+\+ compiler"):
        stubs.build(site, tmp_path)
