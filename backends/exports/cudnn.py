"""The mask as `mask_func` of cuDNN's Flex Attention: a table of each query's endpoints."""

from collections.abc import Sequence

import numpy as np
import torch

from perceive_graph.backends.exports.intervals import Intervals, key_intervals, ranges
from perceive_graph.plugins import Array, Batch, BindError, Visibility, chunks, limits

_CELLS_AT_ONCE = 2**17


def mask_func(batch: Batch, *, heads: int | None = None) -> torch.Tensor:
    """int32 [1 or heads, n, items * queries]: a query sees [0, F0), [F1, F2), [F3, F4), ..."""
    by_head = [each.visibility for each in batch.heads(heads)]
    return torch.from_numpy(endpoint_table(by_head)).to(batch.device)


def endpoint_table(by_head: Sequence[Visibility], most: int | None = None) -> Array:
    """`mask_func` on the host. It is refused if a query needs more than `most` endpoints."""
    size, queries, keys = shape = by_head[0].shape
    intervals = {kind: key_intervals(kind) for kind in dict.fromkeys(by_head)}
    lines = {kind: _lines_of_stops(each, shape) for kind, each in intervals.items()}
    count = 1 + max(int(each.max(initial=0)) for each in lines.values())
    if most is None:
        most = limits.DENSE_BYTES // max(1, 4 * len(by_head) * size * queries)
    if count > most:
        raise BindError(
            f"cuDNN's mask_func would take {count:,} endpoints for each query, past the limit of "
            f"{most:,} at this size; split the batch, or use 'magi'"
        )
    endpoints = np.empty((len(by_head), count, size * queries), np.int32)
    for head, kind in enumerate(by_head):
        _write(endpoints[head], intervals[kind], lines[kind], queries, keys)
    return endpoints


def _lines_of_stops(intervals: Intervals, shape: tuple[int, int, int]) -> Array:
    """The line of `mask_func` for each interval's stop. Its start goes in the line before."""
    _, queries, keys = shape
    (firsts,) = np.diff(intervals.run, prepend=-1).nonzero()
    first_key = intervals.rows[intervals.run[firsts]] // queries * keys
    is_prefix = (intervals.start[firsts] == first_key) & (intervals.start_step[firsts] == 0)
    return 2 * ranges(np.where(is_prefix, 0, 1), np.diff(firsts, append=len(intervals.run)))


def _write(endpoints: Array, intervals: Intervals, lines: Array, queries: int, keys: int) -> None:
    tops, heights, run = intervals.rows[:-1], np.diff(intervals.rows), intervals.run
    # Each run's endpoints, after a line for the start of [0, F0). Spare intervals lie at the end.
    table = np.full((1 + len(endpoints), len(tops)), keys, np.int32)
    steps = np.zeros(table.shape, bool)
    table[1] = 0
    first_key = (tops // queries * keys).astype(np.int32)[run]
    table[lines, run], steps[lines, run] = intervals.start - first_key, intervals.start_step
    table[lines + 1, run], steps[lines + 1, run] = intervals.stop - first_key, intervals.stop_step
    table, steps = table[1:], steps[1:]

    below_top = np.arange(heights.sum(), dtype=np.int32) - tops.astype(np.int32).repeat(heights)
    for some in chunks(0, len(endpoints), _CELLS_AT_ONCE // max(1, len(below_top))):
        part = endpoints[some]
        part[:] = table[some].repeat(heights, axis=1)
        np.add(part, below_top, out=part, where=steps[some].repeat(heights, axis=1))
