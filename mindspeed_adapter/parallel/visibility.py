"""Which of each rank's keys one rank's queries can see."""

import functools
from collections import defaultdict

from mindspeed_adapter.ops.attention_tiles import Tiles
from mindspeed_adapter.parallel.layout import Run, TokenLayout


@functools.lru_cache(64)
def visible_tiles(
    layout: TokenLayout, rank: int, causal: bool, window: int | None
) -> list[list[Tiles]]:
    """For each rank that holds keys, the tiles to compute. What is wholly hidden is in none."""
    queries = defaultdict(list)
    for run in layout.runs(rank):
        queries[run.document].append(run)
    plan = []
    for source in range(layout.size):
        # Tiles of one pair of chunks share no row or column, so one kernel call can take them.
        calls: dict[tuple, Tiles] = {}
        for keys in layout.runs(source):
            for run in queries[keys.document]:
                rows, columns, is_causal, reach = _tile(run, keys, causal, window)
                if rows and columns:
                    kind = (run.chunk, keys.chunk, reach)
                    tiles = calls.setdefault(kind, Tiles(is_causal, reach))
                    tiles.rows.ranges.append(_local(run, rows))
                    tiles.columns.ranges.append(_local(keys, columns))
        plan.append(list(calls.values()))
    return plan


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
