"""Work out which scores `atten_mask`, `sparse_mode` and the token window hide."""

import functools

import torch

from tests.support.npu.kernels.registry import require

UNLIMITED = 2**31 - 1


def hidden_scores(call, heads: int, sizes: list[tuple[int, int]]):
    """For each sequence's (Sq, Skv), a bool [Sq, Skv] or [1 or N, Sq, Skv]; True is hidden."""
    mode, mask = call.sparse_mode, call.atten_mask
    require(0 <= mode <= 8, "sparse_mode must be 0 to 8")
    if mode > 4:
        raise NotImplementedError("the CPU kernel does not model sparse modes 5 to 8")

    if mask is None:
        # The device would attend to everything, silently, which no such caller means.
        require(
            mode == 0 and min(call.pre_tockens, call.next_tockens) >= max(map(max, sizes)) - 1,
            "sparse_mode and the token window are ignored without atten_mask",
        )
        hidden = [torch.zeros(size, dtype=torch.bool) for size in sizes]
    else:
        require(mask.dtype in (torch.bool, torch.uint8), "atten_mask must be bool or uint8")
        hidden = _explicit(call, heads, sizes) if mode < 2 else _compressed(call, sizes)

    if any(each.all(-1).any() for each in hidden):
        require(call.input_layout != "TND", "TND does not allow fully hidden rows")
        # The documentation names mode 3 as a case that the kernel detects by itself.
        require(
            call.inner_precise == 2 or mode == 3,
            "fully hidden rows need inner_precise=2 (in atten_mask, True means hidden)",
        )
    return hidden


def _explicit(call, heads, sizes):
    mask, batch = call.atten_mask.bool(), len(sizes)
    longest = tuple(map(max, zip(*sizes, strict=True)))
    leading = [()] if call.input_layout == "TND" else [(), (1, 1), (batch, 1), (batch, heads)]
    shapes = [(*each, *longest) for each in leading]
    require(mask.shape in shapes, f"atten_mask's shape must be one of {shapes}")

    masks = zip(mask.expand(batch, *mask.shape[-3:]), sizes, strict=True)
    hidden = [each[..., :rows, :columns] for each, (rows, columns) in masks]
    if call.sparse_mode == 0:
        # The kernel skips blocks outside the window without reading the mask there.
        for each, size in zip(hidden, sizes, strict=True):
            outside = _outside_band(size, call.pre_tockens, call.next_tockens, from_end=False)
            require((each | ~outside).all(), "atten_mask must hide all outside the token window")
    return hidden


def _compressed(call, sizes):
    require(
        torch.equal(call.atten_mask.bool(), _compressed_mask()),
        "sparse modes 2 to 4 need the 2048x2048 mask that is True strictly above the diagonal",
    )
    before, after = UNLIMITED, 0
    if call.sparse_mode == 4:
        before, after = call.pre_tockens, call.next_tockens
        require(before + after >= 0, "the token window must not be empty")
    return [_outside_band(size, before, after, from_end=call.sparse_mode > 2) for size in sizes]


def _outside_band(size, before, after, *, from_end):
    rows, columns = size
    diagonal = torch.arange(rows)[:, None] + (columns - rows if from_end else 0)
    ahead = torch.arange(columns) - diagonal
    return (ahead > after) | (ahead < -before)


@functools.cache
def _compressed_mask():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1)
