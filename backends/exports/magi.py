"""The mask as the slices of MagiAttention's `flex_flash_attn_func`."""

import numpy as np
import torch

from perceive_graph.backends.exports.intervals import Intervals, key_intervals, require_few
from perceive_graph.plugins import Array, Batch, ranges

_FULL, _CAUSAL, _INVERSE_CAUSAL = 0, 1, 2  # a slice's type; the last two add up to "both"


def slices(batch: Batch) -> dict[str, torch.Tensor]:
    """The kernel's three keyword arguments. Even the slices' whole rectangles share no cell."""
    intervals = key_intervals(batch.visibility)
    is_slanted = (intervals.start_step | intervals.stop_step) != 0
    table = np.hstack([_full(intervals, ~is_slanted), _slanted(intervals, is_slanted)]).T
    table = table[np.lexsort((table[:, 2], table[:, 0]))]
    arguments = {"q_ranges": table[:, :2], "k_ranges": table[:, 2:4], "attn_type_map": table[:, 4]}
    return {
        name: torch.from_numpy(values.astype(np.int32, order="C")).to(batch.device)
        for name, values in arguments.items()
    }


def _full(intervals: Intervals, chosen: Array) -> Array:
    """An interval that stays the same through several runs is one slice."""
    order = np.flatnonzero(chosen)
    order = order[intervals.start[order].argsort(kind="stable")]
    run, start, stop = intervals.run[order], intervals.start[order], intervals.stop[order]
    is_cut = np.ones(len(order) + 1, bool)
    is_cut[1:-1] = (np.diff(run) != 1) | (start[1:] != start[:-1]) | (stop[1:] != stop[:-1])
    first, last = np.flatnonzero(is_cut[:-1]), np.flatnonzero(is_cut[1:])
    top, bottom = intervals.rows[run[first]], intervals.rows[run[last] + 1]
    return np.array([top, bottom, start[first], stop[first], np.full(len(first), _FULL)])


def _slanted(intervals: Intervals, chosen: Array) -> Array:
    """Slices for intervals that move, each of so few rows that it ends before the next begins."""
    rows, (at,) = intervals.rows, chosen.nonzero()
    run, start, stop, start_step, stop_step = (column[at] for column in intervals[1:])
    tallest = np.diff(rows)
    follows = (run[1:] == run[:-1]) & (stop_step[:-1] & start_step[1:] != 0)
    np.minimum.at(tallest, run[1:][follows], (start[1:] - stop[:-1])[follows] + 1)

    counts = -(-np.diff(rows) // tallest)[run]
    require_few(counts.sum())
    number = ranges(0, counts)
    run, start, stop, start_step, stop_step = (
        column.repeat(counts) for column in (run, start, stop, start_step, stop_step)
    )
    top = rows[run] + number * tallest[run]
    bottom = np.minimum(top + tallest[run], rows[run + 1])
    start, stop = (
        start + start_step * (top - rows[run]),
        stop + stop_step * (bottom - 1 - rows[run]),
    )
    table = np.array([top, bottom, start, stop, _CAUSAL * stop_step + _INVERSE_CAUSAL * start_step])
    return table[:, start < stop]
