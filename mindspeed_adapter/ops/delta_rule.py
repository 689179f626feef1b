"""The gated delta rule, as matmuls over chunks of tokens.

For each head, with a state h [K, V], and q and k of unit length:

    h[t] = exp(g[t]) (I - β[t] k[t] k[t]ᵀ) h[t-1] + β[t] k[t] v[t]ᵀ,    y[t] = h[t]ᵀ q[t] / √K

S tokens, batch b, G key heads, H = G R value heads, and c chunks of Q tokens. torch_npu's kernels
have no backward, so this is the NPU's path too. All of it is in fp32, and is computed again in
backward.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindspeed_adapter.ops.dispatch import at_least_fp32, recomputed
from mindspeed_adapter.ops.ssd import RESET
from mindspeed_adapter.ops.ssd_chunks import constant

# A weaker decay counts as 0. Its products would be denormal, which a CPU multiplies very slowly.
FAINTEST = -30.0


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None = None,
    *,
    chunk: int,
    starts: Tensor | None = None,
) -> Tensor:
    """q, k: [S, b, G, K], of any length. v: [S, b, H, V]. g: [S, b, H], negative. beta: [S, b, H].

    initial: [b, H, K, V]. starts: [S], true where a document starts from a state of zero.
    Returns [S, b, H, V] in v's dtype.
    """
    return recomputed(_output, q, initial, k, v, g, beta, chunk, starts)


def transition(
    k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, chunk: int, starts: Tensor | None = None
) -> Tensor:
    """[b, H, K, K + V]: P beside N, such that these tokens turn a state h into P h + N."""
    return recomputed(_transition, k, v, g, beta, chunk, starts)


class _Chunks(NamedTuple):
    """From a state h, a chunk's tokens write `written - erased h`, and leave `kept h + added`."""

    keys: Tensor  # [c, b, G, 1, Q, K]
    decays: Tensor  # [c, b, G, R, Q, Q]: from each token to each later one.
    since_start: Tensor  # [c, b, G, R, Q, 1]
    written: Tensor  # [c, b, G, R, Q, V]
    erased: Tensor  # [c, b, G, R, Q, K]
    kept: Tensor  # [c, b H, K, K]
    added: Tensor  # [c, b H, K, V]


def _chunked(x: Tensor, chunk: int, groups: int) -> Tensor:
    """[S, b, G or H, D] to [c, b, G, 1 or R, Q, D]. Padding has β = g = 0, so it is inert."""
    if padding := -len(x) % chunk:
        x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, padding))
    x = x.unflatten(2, (groups, -1)).unflatten(0, (-1, chunk)).movedim(1, -2)
    return at_least_fp32(x).contiguous()


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _exp(x: Tensor) -> Tensor:
    return F.threshold(x, FAINTEST, RESET).exp()


def _prepare(k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunk: int, starts: Any) -> _Chunks:
    if starts is not None:
        g = g.masked_fill(starts[:, None, None], RESET)
    chunk, groups = min(chunk, len(k)), k.shape[2]
    k, v, g, beta = (_chunked(x, chunk, groups) for x in (k, v, g[..., None], beta[..., None]))
    k, (below, above) = _unit(k), _triangles(chunk, k.dtype, k.device)
    # Every exponent is a sum of terms of one sign. A difference of two running sums would lose
    # the weak decays that follow a strong one.
    decays, since_start = _exp((g * below).cumsum(-2) + above), _exp(g.cumsum(-2))
    mixing = _Inverse.apply((k @ k.mT * below) * beta * decays) * beta.mT
    # Expanded by hand, since torch_npu's backward of a product does not sum over a broadcast.
    written, erased = mixing @ v, (mixing * since_start.mT) @ k.expand(*v.shape[:-1], -1)
    leaving = (k * decays[..., -1, :, None]).mT
    identity = _identity(k.shape[-1], k.dtype, k.device)
    kept = since_start[..., -1:, :] * identity - leaving @ erased
    added = leaving @ written
    return _Chunks(k, decays, since_start, written, erased, kept.flatten(1, 3), added.flatten(1, 3))


def _output(q: Tensor, initial: Tensor | None, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    chunks = _prepare(k, v, *rest)
    added, queries = chunks.added, _chunked(q, chunks.keys.shape[-2], k.shape[2])
    queries = _unit(queries) * q.shape[-1] ** -0.5
    first = torch.zeros_like(added[0]) if initial is None else initial.flatten(0, 1)
    states = _States.apply(chunks.kept, added, first)[:-1].unflatten(1, chunks.written.shape[1:4])
    writes = chunks.written - chunks.erased @ states
    scores = queries @ chunks.keys.mT * chunks.decays
    y = (queries * chunks.since_start) @ states + scores @ writes
    return y.movedim(-2, 1).flatten(0, 1).flatten(2, 3)[: len(q)].to(v.dtype)


def _transition(k: Tensor, *rest: Any) -> Tensor:
    chunks, width = _prepare(k, *rest), k.shape[-1]
    added = F.pad(chunks.added, (width, 0))
    identity = F.pad(_identity(width, added.dtype, added.device), (0, added.shape[-1] - width))
    last = _States.apply(chunks.kept, added, identity.expand_as(added[0]))[-1]
    return last.unflatten(0, (k.shape[1], -1)).clone()


class _States(torch.autograd.Function):
    """The state before each chunk, and after the last: one call a chunk in either direction."""

    @staticmethod
    def forward(ctx: Any, kept: Tensor, added: Tensor, first: Tensor) -> Tensor:
        states = torch.cat((first[None], added))
        for at in range(len(kept)):
            states[at + 1].baddbmm_(kept[at], states[at])
        ctx.save_for_backward(kept, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (kept, states), grad = ctx.saved_tensors, grad.clone(memory_format=torch.contiguous_format)
        for at in reversed(range(len(kept))):
            grad[at].baddbmm_(kept[at].mT, grad[at + 1])
        return grad[1:] @ states[:-1].mT, grad[1:], grad[0]


class _Inverse(torch.autograd.Function):
    """(I + A)⁻¹, for an A [..., Q, Q] that is zero from its diagonal up."""

    @staticmethod
    def forward(ctx: Any, A: Tensor) -> Tensor:
        inverse = _identity(size := A.shape[-1], A.dtype, A.device)
        if A.device.type != "npu":
            inverse = torch.linalg.solve_triangular(A, inverse, upper=False, unitriangular=True)
        else:
            # Inverted blocks are joined in pairs. A's powers would overflow where keys are alike.
            first, *corners = _corners(size, A.dtype, A.device)
            inverse = torch.addcmul(inverse, A, first, value=-1)
            for corner in corners:
                inverse = inverse - inverse @ (A * corner) @ inverse
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return (inverse.mT @ grad @ inverse.mT).neg_()


@constant
def _identity(size: int) -> Tensor:
    return torch.eye(size)


@constant
def _triangles(size: int) -> Tensor:
    """Ones below the diagonal, and `RESET` above it."""
    ones = torch.ones(size, size)
    return torch.stack((ones.tril(-1), RESET * ones.triu(1)))


@constant
def _corners(size: int) -> Tensor:
    """For blocks of 2, 4, 8 and so on along the diagonal: ones in their lower left quarters."""
    places, levels = torch.arange(size), torch.arange(max(size - 1, 1).bit_length())
    return ((places[:, None] ^ places) >> levels[:, None, None] == 1).tril()
