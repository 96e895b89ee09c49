"""The mask as `mask_func` of cuDNN's Flex Attention: a table of each query's endpoints."""

from collections.abc import Sequence

import numpy as np
import torch

from perceive_graph.backends.exports.intervals import Intervals, key_intervals
from perceive_graph.plugins import Array, Batch, BindError, Visibility, chunks, limits, ranges

_CELLS_AT_ONCE = 2**22


def mask_func(batch: Batch, *, heads: int | None = None) -> torch.Tensor:
    """int32 [1 or heads, n, items * queries]: a query sees [0, F0), [F1, F2), [F3, F4), ..."""
    by_head = [each.visibility for each in batch.heads(heads)]
    return torch.from_numpy(endpoint_table(by_head)).to(batch.device)


def endpoint_table(by_head: Sequence[Visibility]) -> Array:
    """`mask_func` on the host."""
    size, queries, _ = shape = by_head[0].shape
    intervals = {kind: key_intervals(kind) for kind in dict.fromkeys(by_head)}
    lines = {kind: _lines_of_stops(each, shape) for kind, each in intervals.items()}
    count = 1 + max(int(each.max(initial=0)) for each in lines.values())
    most = limits.DENSE_BYTES // max(1, 4 * len(by_head) * size * queries)
    if count > most:
        raise BindError(
            f"cuDNN's mask_func would take {count:,} endpoints for each query, past the limit of "
            f"{most:,} at this size; split the batch, or use 'magi'"
        )
    tables = {kind: _endpoints(intervals[kind], lines[kind], count, shape) for kind in intervals}
    if len(by_head) == 1:
        return tables[by_head[0]][None]  # stacking would copy it
    return np.stack([tables[kind] for kind in by_head])


def _lines_of_stops(intervals: Intervals, shape: tuple[int, int, int]) -> Array:
    """The line of `mask_func` for each interval's stop. Its start goes in the line before."""
    _, queries, keys = shape
    (firsts,) = np.diff(intervals.run, prepend=-1).nonzero()
    first_key = intervals.rows[intervals.run[firsts]] // queries * keys
    is_prefix = (intervals.start[firsts] == first_key) & (intervals.start_step[firsts] == 0)
    return 2 * ranges(np.where(is_prefix, 0, 1), np.diff(firsts, append=len(intervals.run)))


def _endpoints(
    intervals: Intervals, lines: Array, count: int, shape: tuple[int, int, int]
) -> Array:
    _, queries, keys = shape
    tops, heights, run = intervals.rows[:-1], np.diff(intervals.rows), intervals.run
    # Each run's endpoints, after a line for the start of [0, F0). Spare intervals lie at the end.
    by_run = np.full((1 + count, len(tops)), keys, np.int32)
    by_run[1] = 0
    first_key = (tops // queries * keys).astype(np.int32)[run]
    by_run[lines, run] = intervals.start - first_key
    by_run[lines + 1, run] = intervals.stop - first_key
    endpoints = by_run[1:].repeat(heights, axis=1)

    for line, step in (lines - 1, intervals.start_step), (lines, intervals.stop_step):
        moving = np.flatnonzero(step)
        height = heights[run[moving]]
        for some in chunks(0, len(moving), _CELLS_AT_ONCE // height.max(initial=1)):
            at, below_top = moving[some], ranges(0, height[some])
            first_cell = line[at] * endpoints.shape[1] + tops[run[at]]
            endpoints.ravel()[first_cell.repeat(height[some]) + below_top] += below_top
    return endpoints
