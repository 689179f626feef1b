"""Mamba's operators, each beside its plain formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.diagnostics import formulas
from mindspeed_adapter.diagnostics.case import Case
from mindspeed_adapter.ops.causal_conv import causal_conv
from mindspeed_adapter.ops.gated_norm import gated_norm
from mindspeed_adapter.ops.ssd import ssd_scan


def cases(length: int) -> Iterator[Case]:
    """Two samples of two documents each, with 4 heads in 2 groups."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    positions = torch.cat((torch.arange(length // 3), torch.arange(length - length // 3)))
    x, gate = random(2, length, 2, 128)
    inputs = [x, random(128, 4), random(128)]
    yield Case("causal_conv", causal_conv, plain_conv, inputs, {"positions": positions})
    yield Case("causal_conv, one document", causal_conv, plain_conv, inputs)
    options = {"groups": 2, "eps": 1e-5}
    yield Case("gated_norm", gated_norm, plain_gated_norm, [x, gate, random(128)], options)
    dt, A = F.softplus(random(length, 2, 4) - 3), -random(4).exp()
    inputs = [x.view(length, 2, 4, 32), dt, A, *random(2, length, 2, 2, 32) / 4, random(4)]
    scans = (partial(_output, each) for each in (partial(ssd_scan, chunk=64), recurrence))
    yield Case("ssd_scan", next(scans), next(scans), inputs, {"starts": positions == 0})


def _output(scan: Any, *inputs: Tensor, **options: Any) -> Tensor:
    return scan(*inputs, **options)[0]


def recurrence(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    initial: Tensor | None = None,
    *,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`ssd_scan`, one token at a time."""
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (B, C))
    state = x.new_zeros(*x.shape[1:], B.shape[-1]) if initial is None else initial
    kept = (dt * A).exp() if starts is None else (dt * A).exp() * ~starts[:, None, None]
    outputs = []
    for decay, value, key, query in zip(kept, dt[..., None] * x, B, C, strict=True):
        state = decay[..., None, None] * state + value[..., None] * key[..., None, :]
        outputs.append((state * query[..., None, :]).sum(-1))
    return torch.stack(outputs) + D[:, None] * x, state


def plain_conv(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor | None = None) -> Tensor:
    splits = [] if positions is None else (positions == 0).nonzero().flatten().tolist()
    outputs = [
        F.conv1d(F.pad(each, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(bias))
        for each in x.permute(1, 2, 0).tensor_split(splits, -1)
        if each.numel()
    ]
    return F.silu(torch.cat(outputs, -1)).permute(2, 0, 1)


def plain_gated_norm(x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float) -> Tensor:
    """As Mamba2 defines it: the gate comes first, and each group has its own mean square."""
    pairs = zip((x * F.silu(gate)).chunk(groups, -1), weight.chunk(groups), strict=True)
    return torch.cat([formulas.rms_norm(part, gain, eps) for part, gain in pairs], -1)
