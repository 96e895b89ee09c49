"""Writes a dense mask whose rows come in long runs, by copying rows and not comparing cells."""

import numpy as np

from perceive_graph.plugins import Array, Lane, Visibility, chunks

_COMPARED_AT_ONCE = 2**18  # few enough to stay in cache
_SMALL_ITEM = 2**20  # cells; past this, it pays to leave the hidden ones untouched
_CELLS_PER_RUN = 40_000  # how many cells can be unpacked from bits in the time that one run takes
_RUN_ROWS = 256


def write_runs(visibility: Visibility) -> Array | None:
    """The mask less its self edges, or None if runs are too many for this to pay."""
    _, queries, keys = visibility.shape
    if not visibility.lanes or any(lane.bands for lane in visibility.lanes):
        return None
    # Row t is True before column t: a view of one line serves every triangle.
    line = np.arange(2 * keys) < keys
    stairs = np.ndarray((keys + 1, keys), bool, line, offset=keys, strides=(-1, 1))
    is_small = queries * keys <= _SMALL_ITEM and queries <= keys
    return (_stretch if is_small else _write_lanes)(visibility, stairs)


def _stretch(visibility: Visibility, stairs: Array) -> Array | None:
    """Work out one row for each run of like rows, and repeat it. None if runs are too many."""
    size, queries, keys = visibility.shape
    lanes = visibility.lanes
    rows = max(len(column) for lane in lanes for column in lane[:3])
    columns = np.empty((3, len(lanes), rows, queries), np.int32)
    for number, lane in enumerate(lanes):
        columns[0, number], columns[1, number], columns[2, number] = lane[:3]
    # Rows that stop at the diagonal are alike, once a triangle is left to cut them all.
    key = np.arange(keys + 1, dtype=np.int32)
    np.putmask(columns[1], columns[1] == key[1 : queries + 1], keys + 1)
    is_first = np.empty(queries + 1, bool)
    is_first[0] = is_first[-1] = True
    np.logical_or.reduce(columns[..., 1:] != columns[..., :-1], axis=(0, 1, 2), out=is_first[1:-1])
    borders = is_first.nonzero()[0]
    firsts, heights = borders[:-1], borders[1:] - borders[:-1]
    if len(firsts) * keys * size > _COMPARED_AT_ONCE:
        return None
    start, stop, wants = columns.take(firsts, axis=-1)[..., None]
    stacked = Lane(start, stop, wants, np.array([lane.bits for lane in lanes]))
    seen = stacked.allows(lambda column: column, lambda bits: bits[:, :, None], key[:-1])
    mask: Array = np.logical_or.reduce(seen).repeat(heights, axis=1)
    mask &= stairs[1 : queries + 1]
    if ((stop <= keys) & (stop > borders[:-1, None])).any():
        mask |= np.logical_or.reduce(seen & (stop <= keys)).repeat(heights, axis=1)
    return mask


def _write_lanes(visibility: Visibility, stairs: Array) -> Array | None:
    size, queries, keys = visibility.shape
    runs = sum(np.count_nonzero(each) + len(each) for each in map(_breaks, visibility.lanes))
    if runs * _CELLS_PER_RUN > size * queries * keys:
        return None
    # Zeroed pages cost nothing until they are written, and most of a mask never is.
    mask = np.zeros(visibility.shape, bool)
    for number, lane in enumerate(visibility.lanes):
        shared = len(lane.start) == len(lane.stop) == len(lane.wants) == 1
        for items in [slice(None)] if shared else chunks(0, len(mask), 1):
            part = lane if shared else _of_items(lane, items)
            _write_lane(mask[items], part, stairs, blank=number == 0)
    return mask


def _of_items(lane: Lane, items: slice) -> Lane:
    def rows(column: Array) -> Array:
        return column[items] if len(column) > 1 else column

    return lane.map(rows, rows)


def _breaks(lane: Lane) -> Array:
    """A run's rows want the same keys, and their intervals move by 0 or 1 a row."""
    start, stop, wants = lane[:3]
    steps = (start[:, 1:] - start[:, :-1]) | (stop[:, 1:] - stop[:, :-1])
    breaks: Array = (steps >> 1) | (wants[:, 1:] ^ wants[:, :-1])
    return breaks


def _write_lane(mask: Array, lane: Lane, stairs: Array, blank: bool) -> None:
    start, stop, wants = lane.start[0], lane.stop[0], lane.wants[0]
    breaks = _breaks(lane)[0].nonzero()[0].tolist()
    wanted: dict[int, Array] = {}
    for before, last in zip([-1, *breaks], [*breaks, len(start) - 1], strict=True):
        want = wants.item(last)
        if not want or stop.item(last) <= start.item(before + 1):
            continue
        if want not in wanted:
            wanted[want] = (lane.bits[:, None] & want) != 0
        for top in range(before + 1, last + 1, _RUN_ROWS):
            rows = slice(top, min(top + _RUN_ROWS, last + 1))
            _write_run(mask[:, rows], start[rows], stop[rows], wanted[want], stairs, blank)


def _write_run(
    mask: Array, start: Array, stop: Array, keys: Array, stairs: Array, blank: bool
) -> None:
    """A rectangle that all the rows see, and a slanted edge on either side of it."""
    left, right = start.item(0), stop.item(-1)
    inner_left = min(start.item(-1), right)
    inner_right = max(stop.item(0), inner_left)
    for begin, end in (left, inner_left), (inner_left, inner_right), (inner_right, right):
        if begin >= end:
            continue
        seen = keys[:, :, begin:end]
        if begin < start.item(-1):
            seen = seen > stairs[start, begin:end]
        if end > stop.item(0):
            seen = seen & stairs[stop, begin:end]
        if blank:
            mask[:, :, begin:end] = seen
        else:
            mask[:, :, begin:end] |= seen
