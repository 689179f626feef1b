"""Which of each rank's keys one rank's queries can see."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from mindspeed_adapter.ops.attention_tiles import Tiles, positions_of
from mindspeed_adapter.parallel.layout import Run, TokenLayout
from mindspeed_adapter.platforms.devices import upload

MOST_PIECES = 4  # Beyond this, gathering the rows takes fewer launches.


@functools.lru_cache(64)
def visible_tiles(
    layout: TokenLayout, rank: int, causal: bool, window: int | None
) -> list[list[Tiles]]:
    """For each rank that holds keys, the tiles to compute. What is wholly hidden is in none.

    Their rows and columns count tokens in `chunk_order`.
    """
    queries = defaultdict(list)
    for run in _by_chunk(layout, rank):
        queries[run.document].append(run)
    plan = []
    for source in range(layout.size):
        # Tiles of one pair of chunks share no row or column, so one kernel call can take them.
        calls: dict[tuple, Tiles] = {}
        for keys in _by_chunk(layout, source):
            for run in queries[keys.document]:
                rows, columns, is_causal, reach = _tile(run, keys, causal, window)
                if rows and columns:
                    kind = (run.chunk, keys.chunk, reach)
                    tiles = calls.setdefault(kind, Tiles(is_causal, reach))
                    tiles.rows.ranges.append(_local(run, rows))
                    tiles.columns.ranges.append(_local(keys, columns))
        plan.append([each for tiles in calls.values() for each in _without_gaps(tiles)])
    return plan


@functools.lru_cache(64)
def chunk_order(
    layout: TokenLayout, rank: int, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """The index that puts a rank's tokens in the tiles' order, and the one that undoes it."""
    if len(layout.segments) == 1:
        return None
    runs = _sorted_runs(layout, rank)
    order = positions_of([range(run.local, run.local + len(run.tokens)) for run in runs])
    return upload(order, device), upload(order.argsort(), device)


def _sorted_runs(layout: TokenLayout, rank: int) -> list[Run]:
    """Every segment's first chunk, and then every second one. So a tile's rows lie together."""
    return sorted(layout.runs(rank), key=lambda run: run.chunk)


def _by_chunk(layout: TokenLayout, rank: int) -> Iterator[Run]:
    """The runs, each with its place in `chunk_order`."""
    local = 0
    for run in _sorted_runs(layout, rank):
        yield run._replace(local=local)
        local += len(run.tokens)


def _without_gaps(tiles: Tiles) -> list[Tiles]:
    """A few calls on slices, if they can stand for this one."""
    pieces: list[Tiles] = []
    stops = None
    for rows, columns in zip(tiles.rows.ranges, tiles.columns.ranges, strict=True):
        if (rows.start, columns.start) != stops:
            pieces.append(Tiles(tiles.causal, tiles.window))
        pieces[-1].rows.ranges.append(rows)
        pieces[-1].columns.ranges.append(columns)
        stops = (rows.stop, columns.stop)
    return pieces if len(pieces) <= MOST_PIECES else [tiles]


def _tile(
    queries: Run, keys: Run, causal: bool, window: int | None
) -> tuple[range, range, bool, int | None]:
    """The rows and columns in sight of each other, and the tile's own `causal` and `window`."""
    rows, columns = queries.tokens, keys.tokens
    if not causal or rows == columns:
        return rows, columns, causal, window
    if columns.start > rows.start:
        return range(0), range(0), False, None
    if window is None or rows[-1] - columns.start <= window:
        return rows, columns, False, None
    rows = range(rows.start, min(rows.stop, columns.stop + window))
    columns = range(max(columns.start, rows.start - window), columns.stop)
    # A tile aligns its last query with its last key, which is really this much older.
    return rows, columns, False, window - (rows.stop - columns.stop)


def _local(run: Run, tokens: range) -> range:
    start = run.local + tokens.start - run.tokens.start
    return range(start, start + len(tokens))
