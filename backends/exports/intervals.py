"""Each query's sorted key intervals: the one form from which every export is made."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from perceive_graph.backends.exports.runs import linear_pieces, run_begins
from perceive_graph.plugins import Array, BindError, Lane, Visibility, limits, ranges


class Intervals(NamedTuple):
    """Key intervals, stored once for each run of rows. Items lie end to end on both axes.

    Row `rows[run] + i` sees the keys from `start + i * start_step` up to `stop + i * stop_step`.
    Intervals are in the order of their runs, and then of their keys. They never overlap, though
    in a run's first or last row one may be empty or touch the next.
    """

    rows: Array  # the first row of each run, and then the number of rows
    run: Array  # this and the rest have an entry for each interval
    start: Array
    stop: Array
    start_step: Array  # 0 or 1
    stop_step: Array


def key_intervals(visibility: Visibility) -> Intervals:
    """The mask as attention applies it: a padding query sees nothing."""
    size, queries, keys = visibility.shape
    if not size * queries * keys:
        return Intervals(np.unique([0, size * queries]), *np.zeros((5, 0), np.int64))
    own = Lane(visibility.own, visibility.own + 1, visibility.own >= 0, np.ones((1, 1), np.int32))
    lanes = [_end_to_end(lane, visibility) for lane in (own, *visibility.lanes)]
    first_keys, first_rows = (np.tile(np.arange(length) == 0, size) for length in (keys, queries))
    stretch_begins = [
        linear_pieces([], [band.value for band in lane.bands], first_keys) for lane in lanes
    ]
    rows = np.append(np.flatnonzero(run_begins(lanes, stretch_begins, first_rows)), size * queries)

    # Bounds are taken half a row below each run's first, and doubled. So one that moves is odd,
    # and it lies after one that stands at the same key, as it will in the run's other rows.
    tops = rows[:-1]
    seconds = np.minimum(tops + 1, rows[1:] - 1)
    shift = (2 * size * keys + 1).bit_length()
    starts, stops, count = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
    for lane, begins in zip(lanes, stretch_begins, strict=True):
        for run, start, stop in _lane_intervals(lane, begins, tops, seconds):
            require_few(count := count + len(run))
            is_kept, origin = start < stop, run << shift
            starts.append((origin + start)[is_kept])
            stops.append((origin + stop)[is_kept])
    start, stop = _union(np.concatenate(starts), np.concatenate(stops))
    key_bits = (1 << shift) - 1
    first, last = (start & key_bits).astype(np.int32), (stop & key_bits).astype(np.int32)
    return Intervals(rows, start >> shift, first >> 1, last >> 1, first & 1, last & 1)


def require_few(count: int) -> None:
    if count > limits.KEY_INTERVALS:
        raise BindError(
            f"the mask's keys are too scattered to export: it takes over {limits.KEY_INTERVALS:,} "
            "intervals; split the batch, or use block_mask"
        )


def _end_to_end(lane: Lane, visibility: Visibility) -> Lane:
    """The lane with flat columns, which are 0 in rows that take no part in it."""
    size, _, keys = visibility.shape
    in_use = visibility.valid & (lane.wants != 0) & (lane.start < lane.stop)
    origin = np.arange(size, dtype=np.int32)[:, None] * keys
    return lane._replace(start=lane.start + origin, stop=lane.stop + origin).map(
        lambda column: (column * in_use).ravel(),
        lambda column: np.broadcast_to(column, (size, keys)).ravel(),
    )


def _lane_intervals(
    lane: Lane, stretch_begins: Array, tops: Array, seconds: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Runs, and the doubled bounds of what they see in each stretch of keys within their reach."""

    def doubled(column: Array, runs: Array) -> Array:
        return np.add(column[tops[runs]], column[seconds[runs]], dtype=np.int64)

    wants = lane.wants[tops]
    for want in np.unique(wants[wants != 0]):
        is_wanted = (lane.bits & want) != 0
        cuts = np.flatnonzero(linear_pieces([is_wanted], [], stretch_begins))
        firsts, ends = cuts[is_wanted[cuts]], np.append(cuts[1:], len(is_wanted))[is_wanted[cuts]]

        runs = np.flatnonzero(wants == want)
        start, stop = doubled(lane.start, runs), doubled(lane.stop, runs)
        nearest = (2 * ends).searchsorted(start, side="right")
        counts = (2 * firsts).searchsorted(stop) - nearest
        require_few(counts.sum())
        stretch = ranges(nearest, counts)
        start = np.maximum(start.repeat(counts), (2 * firsts)[stretch])
        stop = np.minimum(stop.repeat(counts), (2 * ends)[stretch])
        for band in lane.bands:
            # Where the value rises along a stretch, a band bounds the keys. Elsewhere it admits
            # all of them or none.
            low, high = doubled(band.low, runs), doubled(band.high, runs)
            low, high, value = low.repeat(counts), high.repeat(counts), band.value[firsts]
            rises = (band.value[ends - 1] > value)[stretch]
            offset, value = 2 * (firsts - value)[stretch], value[stretch]
            start = np.where(rises, np.maximum(start, low + offset), start)
            stop = np.where(rises, np.minimum(stop, high + offset), stop)
            stop[~rises & ((value < low >> 1) | (value >= high >> 1))] = 0
        yield runs.repeat(counts), start, stop


def _union(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Sorted apart, starts and stops leave a gap just where the intervals do."""
    starts.sort(kind="stable")  # it merges the lanes' sorted parts in linear time
    stops.sort(kind="stable")
    is_gap = np.ones(len(starts) + 1, bool)
    is_gap[1:-1] = stops[:-1] < starts[1:]
    return starts[is_gap[:-1]], stops[is_gap[1:]]
