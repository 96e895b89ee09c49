"""Writes a dense mask in host memory, copying rows rather than comparing cells where it can."""

from collections.abc import Iterator

import numpy as np

from perceive_graph.masks.tokens import Array
from perceive_graph.masks.visibility import Lane, Visibility

_HOST_TILE = 2**18  # cells compared at once: few enough to stay in cache
_SMALL_ITEM = 2**20  # cells; past this, it pays to leave the hidden ones untouched
_CELLS_PER_RUN = 4_000  # how many cells can be compared in the time it takes to write one run
_RUN_ROWS = 256


def write_mask(visibility: Visibility) -> Array:
    size, queries, keys = visibility.shape
    if not size * queries * keys:
        return np.zeros(visibility.shape, bool)
    # Row t is True before column t: a view of one line serves every triangle.
    line = np.arange(2 * keys) < keys
    stairs = np.ndarray((keys + 1, keys), bool, line, offset=keys, strides=(-1, 1))
    is_plain = visibility.lanes and not any(lane.bands for lane in visibility.lanes)
    is_small = queries * keys <= _SMALL_ITEM and queries <= keys
    mask = _stretch(visibility, stairs) if is_plain and is_small else None
    if mask is None:
        mask = _write_lanes(visibility, stairs)
    for item, own in enumerate(visibility.own):
        cells = (own + np.arange(0, queries * keys, keys))[own >= 0]
        mask.reshape(size, -1)[item if len(visibility.own) > 1 else slice(None), cells] = True
    return mask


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
    if len(firsts) * keys * size > _HOST_TILE:
        return None
    start, stop, wants = columns.take(firsts, axis=-1)[..., None]
    stacked = Lane(start, stop, wants, np.array([lane.bits for lane in lanes]))
    seen = stacked.allows(lambda column: column, lambda bits: bits[:, :, None], key[:-1])
    mask: Array = np.logical_or.reduce(seen).repeat(heights, axis=1)
    mask &= stairs[1 : queries + 1]
    if ((stop <= keys) & (stop > borders[:-1, None])).any():
        mask |= np.logical_or.reduce(seen & (stop <= keys)).repeat(heights, axis=1)
    return mask


def _write_lanes(visibility: Visibility, stairs: Array) -> Array:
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


def _write_lane(mask: Array, lane: Lane, stairs: Array, blank: bool) -> None:
    """Write runs of rows that want the same keys, and whose intervals move by 0 or 1 a row."""
    start, stop, wants = lane.start[0], lane.stop[0], lane.wants[0]
    steps = (start[1:] - start[:-1]) | (stop[1:] - stop[:-1])
    breaks = ((steps >> 1) | (wants[1:] ^ wants[:-1])).nonzero()[0].tolist()
    if lane.bands or len(breaks) * _CELLS_PER_RUN > max(mask.size, _HOST_TILE):
        _compare_lane(mask, lane)
        return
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


def _compare_lane(mask: Array, lane: Lane) -> None:
    size, queries, keys = mask.shape
    for rows in chunks(0, queries, _HOST_TILE // (size * keys)):
        active = (lane.wants[:, rows] != 0) & (lane.start[:, rows] < lane.stop[:, rows])
        if active.any():
            hull = slice(lane.start[:, rows][active].min(), lane.stop[:, rows][active].max())
            key = np.arange(hull.start, hull.stop, dtype=np.int32)
            mask[:, rows, hull] |= _allowed(lane, rows, hull, key)


def _allowed(lane: Lane, rows: slice, hull: slice, key: Array) -> Array:
    allowed: Array = lane.allows(lambda c: c[:, rows, None], lambda c: c[:, None, hull], key)
    return allowed


def chunks(begin: int, end: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(at, min(at + step, end)) for at in range(begin, end, step))
