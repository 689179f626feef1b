"""Mamba2's scan, as matrix products over chunks of tokens (the SSD form).

For each head:  h[t] = exp(dt[t] A) h[t-1] + dt[t] x[t] B[t]ᵀ,  y[t] = h[t] C[t] + D x[t].

S tokens, batch b, H heads of width P, G groups of R = H / G heads, state width N, and c chunks of
Q tokens. torch_npu has no scan, so this is the NPU's path too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.dispatch import at_least_fp32
from mindspeed_adapter.ops.ssd_chunks import ChunkStates, FromStates, WithinChunks, decays

# A log-decay whose exponential is exactly 0 in every dtype, and whose sums stay finite.
RESET = -1e4
# States pass through this many chunks in one product, whose cost is quadratic in them.
SPAN = 32


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    initial: Tensor | None = None,
    *,
    chunk: int,
    starts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns y [S, b, H, P] in x's dtype, and the final state [b, H, P, N] in at least fp32.

    x: [S, b, H, P]. dt: [S, b, H], positive. A: [H], negative. B, C: [S, b, G, N]. D: [H].
    initial: [b, H, P, N]. starts: [S], true where a document starts from a state of zero.
    """
    scan = Scan(x, dt, A, B, C, D, chunk, starts)
    final = scan.final if initial is None else scan.final + scan.decay * initial
    return scan.output(scan.local_output(), initial), final


class Scan:
    """The scan in steps, so that a state can travel while `local_output` is computed.

    From an initial state h, the last one is `final + decay * h`. decay: [b, H, 1, 1].
    """

    def __init__(
        self,
        x: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        chunk: int,
        starts: Tensor | None,
    ) -> None:
        self.length, groups = len(x), B.shape[2]
        chunk = min(chunk, self.length)

        def cut(tensor: Tensor) -> Tensor:
            """[S, b, H or G, K] to [c, b, G, Q, R or 1, K]. Padding has dt = 0, so it is inert."""
            if padding := -self.length % chunk:
                tensor = F.pad(tensor, (0, 0, 0, 0, 0, 0, 0, padding))
            return tensor.unflatten(2, (groups, -1)).unflatten(0, (-1, chunk)).movedim(1, 3)

        dt = at_least_fp32(dt)
        log_decay = dt * at_least_fp32(A)
        if starts is not None:
            log_decay = log_decay.masked_fill(starts[:, None, None], RESET)
        self.x, self.B, self.C = cut(x), cut(B).squeeze(4), cut(C).squeeze(4)
        self.dt, self.log_decay = cut(dt[..., None]), cut(log_decay[..., None])
        self.D = D.view(groups, 1, -1, 1)

        # Every exponent is a sum of terms of one sign. A difference of two running sums would
        # lose the weak decays that follow a strong one.
        self.since_start = self.log_decay.cumsum(3)
        later = F.pad(self.log_decay[:, :, :, 1:], (0, 0, 0, 0, 0, 1))
        until_end = later.flip(3).cumsum(3).flip(3)
        states = ChunkStates.apply(self.x, self.dt * until_end.exp(), self.B)
        totals = self.since_start[:, :, :, -1, :, 0].permute(1, 2, 3, 0)
        self.entering, final = _pass_states(states.to(dt.dtype), totals)
        self.final = final.flatten(1, 2)
        self.until_chunk = F.pad(totals.cumsum(-1), (1, 0)).exp().movedim(-1, 0)[..., None, None]
        self.decay = self.until_chunk[-1].flatten(1, 2)

    def local_output(self) -> Tensor:
        """What each token gets from its own chunk. It is most of the work, and needs no state."""
        return WithinChunks.apply(self.x, self.dt, self.log_decay, self.B, self.C, self.D)

    def output(self, local: Tensor, initial: Tensor | None) -> Tensor:
        states = self.entering
        if initial is not None:
            states = states.addcmul(self.until_chunk[:-1], initial.reshape(states.shape[1:]))
        y = FromStates.apply(local, states.to(local.dtype), self.since_start.exp(), self.C)
        y = y.movedim(3, 1).flatten(0, 1).flatten(2, 3)
        return y if len(y) == self.length else y[: self.length]


def _pass_states(states: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, and the one that leaves the last, from a start of zero.

    states: [c, b, G, R, P, N], what each chunk adds. totals: [b, G, R, c], its log-decay.
    """
    added = states.flatten(-2).movedim(0, -2)
    carried, entering = torch.zeros_like(added[..., :1, :]), []
    for span, total in zip(added.split(SPAN, -2), totals.split(SPAN, -1), strict=True):
        weights = decays(F.pad(total, (1, 0))).triu().mT
        passed = weights @ torch.cat((carried, span), -2)
        before, carried = passed.split((total.shape[-1], 1), -2)
        entering.append(before)
    whole = torch.cat(entering, -2) if len(entering) > 1 else entering[0]
    return whole.movedim(-2, 0).unflatten(-1, states.shape[-2:]), carried.view(states.shape[1:])
