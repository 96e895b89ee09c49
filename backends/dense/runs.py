"""Writes lanes without bands by copying rows, and leaves the memory of hidden cells untouched.

A run is a stretch of rows that want the same keys, and whose intervals move by 0 or 1 a row.
"""

from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from perceive_graph.plugins import Array, Lane, Visibility, chunks

_ROWS_AT_ONCE = 256  # the slanted edges of so many rows stay in cache


def count_runs(visibility: Visibility) -> int:
    return sum(int(ends.sum()) + len(ends) for ends in map(_ends_run, visibility.lanes))


def write_runs(visibility: Visibility) -> Array:
    """The mask less its self edges."""
    size, _, keys = visibility.shape
    # Zeroed pages cost nothing until they are written, and most of a mask never is.
    mask = np.zeros(visibility.shape, bool)
    # Row t is True before column t. It is a view of one line, and so takes no memory.
    before = sliding_window_view(np.arange(2 * keys) < keys, keys)[::-1]
    for number, lane in enumerate(visibility.lanes):
        items_agree = len(lane.start) == len(lane.stop) == len(lane.wants) == 1
        for items in chunks(0, size, size if items_agree else 1):
            _write_lane(mask[items], lane.of_items(items), before, is_blank=number == 0)
    return mask


def _ends_run(lane: Lane) -> Array:
    """For each row but the last, whether the next one begins another run."""
    ends: Array = lane.wants[:, 1:] != lane.wants[:, :-1]
    for column in lane.start, lane.stop:
        step = column[:, 1:] - column[:, :-1]
        ends = ends | (step < 0) | (step > 1)
    return ends


def _write_lane(mask: Array, lane: Lane, before: Array, is_blank: bool) -> None:
    start, stop, wants = lane.start[0], lane.stop[0], lane.wants[0]
    borders = [0, *(np.flatnonzero(_ends_run(lane)) + 1).tolist(), len(start)]
    wanted: dict[int, Array] = {}
    for top, bottom in pairwise(borders):
        want = wants.item(top)
        if want and start.item(top) < stop.item(bottom - 1):
            if want not in wanted:
                wanted[want] = (lane.bits[:, None] & want) != 0
            for rows in chunks(top, bottom, _ROWS_AT_ONCE):
                _write_run(mask[:, rows], start[rows], stop[rows], wanted[want], before, is_blank)


def _write_run(
    mask: Array, start: Array, stop: Array, wanted: Array, before: Array, is_blank: bool
) -> None:
    """A rectangle that all the rows see, and a slanted edge on either side of it."""
    left, right = start.item(0), stop.item(-1)
    inner_left = min(start.item(-1), right)
    inner_right = max(stop.item(0), inner_left)
    for begin, end in pairwise((left, inner_left, inner_right, right)):
        if begin >= end:
            continue
        seen = wanted[:, :, begin:end]
        if begin < start.item(-1):
            seen = seen & ~before[start, begin:end]
        if end > stop.item(0):
            seen = seen & before[stop, begin:end]
        if is_blank:
            mask[:, :, begin:end] = seen
        else:
            mask[:, :, begin:end] |= seen
