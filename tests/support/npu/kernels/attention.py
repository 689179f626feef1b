"""out = dropout(softmax(mask(scale * Q K^T))) V, one sequence at a time."""

from types import SimpleNamespace

import torch

from tests.support.npu.kernels.attention_layout import Layout
from tests.support.npu.kernels.attention_mask import hidden_scores
from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_fusion_attention(**arguments):
    """-> out, softmax_max, softmax_sum, an unused tensor, seed, offset, numels."""
    call = _Call(**arguments)
    # The device also ignores the seed and offset passed in, and draws from its default generator.
    generator = torch.npu.default_generators[torch.npu.current_device()]
    seed, offset = generator.initial_seed(), generator.get_offset()

    outs, maxima, sums = [], [], []
    for _, _, v, scores, hidden, kept in call.sequences(seed, offset):
        # A fully hidden row has no documented statistics; NaN exposes code that uses them.
        maximum = scores.amax(-1, keepdim=True) if scores.numel() else scores.sum(-1, keepdim=True)
        maximum = maximum.masked_fill(hidden.all(-1, keepdim=True), torch.nan)
        weights = (scores - maximum).exp()
        total = weights.sum(-1, keepdim=True)
        outs.append(((weights / total).masked_fill(hidden, 0) * kept) @ v)
        maxima.append(maximum)
        sums.append(total)

    out = call.q_layout.join(outs, call.query.dtype)
    statistics = (call.q_layout.join_statistic(x, call.softmax_layout) for x in (maxima, sums))
    return out, *statistics, out.new_empty(0), seed, offset, call.score_count


@kernel
def npu_fusion_attention_grad(
    dy, softmax_max, softmax_sum, attention_in, scale_value, numels, **arguments
):
    """-> dq, dk, dv, dpse, dsink.

    The statistics and `attention_in` are trusted, not recomputed: given those of a longer row of
    keys, the result is this block's share of that row's gradient.
    """
    call = _Call(scale=scale_value, **arguments)
    layout, dtype = call.q_layout, call.query.dtype
    out_shape = layout.join([q[..., : call.v[0].size(-1)] for q in call.q], dtype).shape
    require(
        all(x is not None and (x.shape, x.dtype) == (out_shape, dtype) for x in (dy, attention_in)),
        "dy and attention_in must be like the output",
    )
    require(call.keep_prob == 1 or numels == call.score_count, "numels must be the forward's")
    saved = zip(
        layout.split(dy),
        layout.split(attention_in),
        layout.split_statistic(softmax_max, call.softmax_layout, call.q),
        layout.split_statistic(softmax_sum, call.softmax_layout, call.q),
        strict=True,
    )

    dq, dk, dv = [], [], []
    for (q, k, v, scores, hidden, kept), (d_out, out, maximum, total) in zip(
        call.sequences(call.seed, call.offset), saved, strict=True
    ):
        p = ((scores - maximum).exp() / total).masked_fill(hidden, 0)
        d_scores = call.scale * p * (kept * (d_out @ v.mT) - (d_out * out).sum(-1, keepdim=True))
        dq.append(d_scores @ k)
        dk.append((d_scores.mT @ q).unflatten(0, (-1, call.group)).sum(1))
        dv.append(((p * kept).mT @ d_out).unflatten(0, (-1, call.group)).sum(1))

    dk, dv = call.kv_layout.join(dk, dtype), call.kv_layout.join(dv, dtype)
    return layout.join(dq, dtype), dk, dv, None, torch.empty(0)


class _Call(SimpleNamespace):
    """The checked arguments of either direction, with q, k and v as lists of [N, S, D]."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        for name in ("pse", "prefix", "sink", "dropout_mask"):
            if arguments.get(name) is not None:
                raise NotImplementedError(f"the CPU kernel does not model `{name}`")
        self.input_layout = self.input_layout.upper()
        self._check_options()
        self._split()
        sizes = [(q.size(1), k.size(1)) for q, k in zip(self.q, self.k, strict=True)]
        self.hidden = hidden_scores(self, self.head_num, sizes)
        self.score_count = self.head_num * sum(rows * columns for rows, columns in sizes)

    def sequences(self, seed, offset):
        """Yield q, k, v [N, S, D], then scores, hidden and the dropout factor [N, Sq, Skv]."""
        generator = torch.Generator().manual_seed(seed + offset)
        for q, k, v, hidden in zip(self.q, self.k, self.v, self.hidden, strict=True):
            k, v = k.repeat_interleave(self.group, 0), v.repeat_interleave(self.group, 0)
            scores = (self.scale * q @ k.mT).masked_fill(hidden, -torch.inf)
            kept = 1.0
            if self.keep_prob < 1:
                kept = torch.empty_like(scores).bernoulli_(self.keep_prob, generator=generator)
                kept /= self.keep_prob
            yield q, k, v, scores, hidden, kept

    def _check_options(self):
        layout, tensors = self.input_layout, (self.query, self.key, self.value)
        require(layout in ("BSH", "SBH", "BSND", "BNSD", "TND"), f"unknown layout {layout}")
        require_floats(*tensors)
        require(len({x.dtype for x in tensors}) == 1, "query, key and value must have one dtype")
        require(all(x.dim() == len(layout) for x in tensors), f"the rank must match {layout}")
        require(all(x.numel() for x in tensors), "query, key and value must not be empty")
        require(1 <= self.head_num <= 256, "head_num must be 1 to 256")
        require(0 < self.keep_prob <= 1, "keep_prob must lie in (0, 1]")
        require(self.inner_precise in (0, 1, 2), "inner_precise must be 0, 1 or 2")
        require(self.padding_mask is None, "padding_mask is not supported")
        if layout == "TND":
            require(self.softmax_layout in ("", "TND"), "softmax_layout must be empty or TND")
        else:
            require(
                not (self.softmax_layout or self.actual_seq_qlen or self.actual_seq_kvlen),
                "softmax_layout and sequence lengths are for TND only",
            )

    def _split(self):
        layout = self.input_layout
        self.q_layout = Layout(layout, self.head_num, self.actual_seq_qlen)
        self.q = self.q_layout.split(self.query)
        width = self.q[0].size(-1)
        heads = self.key.size(-1) // width if "H" in layout else self.key.size(layout.index("N"))
        require(heads and self.head_num % heads == 0, "head_num must be a multiple of key heads")
        self.group = self.head_num // heads
        self.kv_layout = Layout(layout, heads, self.actual_seq_kvlen)
        self.k, self.v = self.kv_layout.split(self.key), self.kv_layout.split(self.value)

        require(self.key.shape[:-1] == self.value.shape[:-1], "key and value may differ only in D")
        require(len(self.q) == len(self.k), "query and key must have one batch size")
        require(
            768 >= width == self.k[0].size(-1) >= self.v[0].size(-1),
            "head widths must satisfy 768 >= Dq = Dk >= Dv",
        )
        require(self.scale != 1 or width == 1, "scale was left at its default of 1")


@kernel
def npu_ring_attention_update(input_layout, actual_seq_qlen, input_softmax_layout, **tensors):
    """Two of out [S, B, N * D], maximum and sum [B, N, S, 8] -> one."""
    require(input_layout == "SBH", "only SBH is modelled")
    outs, maxima, sums = (
        torch.stack([tensors[f"{side}_{name}"] for side in ("prev", "cur")])
        for name in ("attn_out", "softmax_max", "softmax_sum")
    )
    _, batch, heads, length, _ = maxima.shape
    require(outs.shape[1:3] == (length, batch), "the statistics must be [B, N, S, 8]")
    require(maxima.isfinite().all(), "nothing says what an infinite maximum gives")
    terms = sums * (maxima - maxima.amax(0)).exp()
    shares = (terms / terms.sum(0))[..., :1].permute(0, 3, 1, 2, 4)
    out = (outs.unflatten(3, (heads, -1)) * shares).sum(0).flatten(2)
    return out.to(outs.dtype), maxima.amax(0), terms.sum(0)
