"""Mamba2's scan, as matmuls over chunks of tokens (the SSD form).

For each head:  h[t] = exp(dt[t] A) h[t-1] + dt[t] x[t] B[t]ᵀ,  y[t] = h[t] C[t] + D x[t].

S tokens, batch b, H heads of width P, G groups of R = H / G heads, state width N, and c chunks of
Q tokens, which make n = c * b * G matmuls. torch_npu has no scan, so this is the NPU's
path too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindspeed_adapter.ops.dispatch import at_least_fp32
from mindspeed_adapter.ops.ssd_chunks import ChunkStates, FromStates, WithinChunks, constant

# A log-decay whose exponential is exactly 0 in every dtype, and whose sums stay finite.
RESET = -1e4
# States pass through this many chunks in one matmul, whose cost is quadratic in them.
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
    """The scan in steps, so that a state can be sent while `local_output` is computed.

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
        self.length, self.batch, groups = len(x), x.shape[1], B.shape[2]
        chunk = min(chunk, self.length)

        def chunked(tensor: Tensor) -> Tensor:
            """[S, b, H or G, K] to [n, R or 1, K, Q]. Padding has dt = 0, so it is inert."""
            if padding := -self.length % chunk:
                tensor = F.pad(tensor, (0, 0, 0, 0, 0, 0, 0, padding))
            tensor = tensor.unflatten(2, (groups, -1)).unflatten(0, (-1, chunk))
            return tensor.movedim(1, -1).flatten(0, 2)

        # Copies: a view would keep the whole of the convolution's output until backward.
        self.x, B, C = (chunked(each).contiguous() for each in (x, B, C))
        self.B, self.C = B.squeeze(1).mT, C.squeeze(1).mT
        self.groups, dt = groups, chunked(at_least_fp32(dt)[..., None]).contiguous()
        self.D = D.to(x.dtype).view(groups, -1, 1, 1)
        log_decay = dt.view(-1, self.batch, len(A), chunk) * at_least_fp32(A)[:, None]
        if starts is not None:
            starts = F.pad(starts, (0, -self.length % chunk)).view(-1, 1, 1, chunk)
            log_decay = log_decay.masked_fill(starts, RESET)
        within = log_decay.clamp(min=RESET) if x.dtype == torch.float16 else log_decay
        self.dt, self.log_decay = dt.to(x.dtype), within.view_as(dt).to(x.dtype)

        # Every exponent is a sum of terms of one sign. A difference of two running sums would
        # lose the weak decays that follow a strong one.
        sums = log_decay.view(-1, chunk).mm(_before_and_after(chunk, dt.dtype, x.device))
        since_start, until_end = sums.exp().view(len(dt), -1, 1, 2 * chunk).chunk(2, -1)
        self.since_start = since_start.to(x.dtype)
        states = ChunkStates.apply(self.x, (dt * until_end).to(x.dtype), self.B).to(dt.dtype)
        self.totals = log_decay.sum(-1).flatten(1).T
        by_head = states.view(-1, len(self.totals), x.shape[3] * self.B.shape[2]).transpose(0, 1)
        self.entering, final = _pass_states(by_head, self.totals)
        self.final = final.view(*x.shape[1:], -1)

    @property
    def decay(self) -> Tensor:
        return self.totals.sum(-1).exp().view(self.batch, -1, 1, 1)

    def local_output(self) -> Tensor:
        """What each token gets from its own chunk. It is most of the work, and needs no state."""
        return WithinChunks.apply(self.x, self.dt, self.log_decay, self.B, self.C, self.D)

    def output(self, local: Tensor, initial: Tensor | None) -> Tensor:
        states = self.entering
        if initial is not None:
            until_chunk = F.pad(self.totals[:, :-1], (1, 0)).cumsum(-1).exp()
            states = states.addcmul(until_chunk[..., None], initial.reshape(len(states), 1, -1))
        states = states.transpose(0, 1).reshape(len(local), -1, self.C.shape[-1])
        y = FromStates.apply(local, states.to(local.dtype), self.since_start, self.C)
        y = y.unflatten(0, (-1, self.batch, self.groups)).movedim(-1, 1).contiguous()
        y = y.flatten(0, 1).flatten(2, 3)
        return y if len(y) == self.length else y[: self.length]


def _pass_states(added: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, and the one that leaves the last, from a start of zero.

    added: [b * H, c, P * N], what each chunk adds. totals: [b * H, c], its log-decay.
    """
    carried, entering = None, []
    spans = zip(added.split(SPAN, 1), totals.split(SPAN, 1), strict=True)
    for span, total in spans if totals.shape[1] > SPAN else [(added, totals)]:
        count = total.shape[1]
        hidden, between = _between(count, total.dtype, total.device).split((1, count))
        weights = torch.addmm(hidden, total, between).exp().view(-1, count + 1, count)
        # Two matmuls, so that backward does nothing for a last state that nothing reads.
        before, last = (each.bmm(span) for each in (weights[:, :count], weights[:, count:]))
        if carried is not None:
            decays = F.pad(total, (1, 0)).cumsum(-1).exp()[..., None]
            before = before.addcmul(decays[:, :count], carried)
            last = last.addcmul(decays[:, count:], carried)
        carried = last
        entering.append(before)
    assert carried is not None
    return torch.cat(entering, 1) if len(entering) > 1 else entering[0], carried


@constant
def _before_and_after(size: int) -> Tensor:
    """[Q, 2 Q]: a matmul with it sums up to each token, and then over the tokens after each."""
    ones = torch.ones(size, size)
    return torch.cat((ones.triu(), ones.tril(-1)), 1)


@constant
def _between(count: int) -> Tensor:
    """For the pairs of a boundary i and a chunk j, flattened: a row that is `RESET` unless j comes
    before i, and then a row for each chunk, which is 1 if that chunk lies between them.
    """
    t, i, j = torch.meshgrid(*map(torch.arange, (count, count + 1, count)), indexing="ij")
    return torch.cat((RESET * (j >= i)[:1], (j < t) & (t < i))).flatten(1)
