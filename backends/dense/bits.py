"""Writes lanes of any form with a bit for each cell, unpacked once all lanes are joined.

Each test in a lane's formula becomes a table of packed rows, of which every query picks one.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from perceive_graph.plugins import Array, Lane, Visibility, chunks

_CELLS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 128  # NumPy accumulates column by column, so these must stay in the cache


class _Table(NamedTuple):
    """Query q of item b has the packed row `rows[group[b, q], number[b, q]]`."""

    rows: Array
    group: Array
    number: Array

    def at(self, queries: slice) -> Array:
        picked: Array = self.rows[self.group[:, queries], self.number[:, queries]]
        return picked


class _PackedLane(NamedTuple):
    """A lane allows the keys that are in all of the first tables, and in none of the others."""

    required: list[_Table]
    excluded: list[_Table]


def write_bits(visibility: Visibility) -> Array:
    """The mask less its self edges."""
    size, queries, keys = visibility.shape
    lanes = [_packed(lane, visibility.shape) for lane in visibility.lanes]
    mask = np.empty(visibility.shape, bool)
    for rows in chunks(0, queries, _CELLS_AT_ONCE // (size * keys)):
        seen = np.zeros((size, rows.stop - rows.start, -(-keys // 8)), np.uint8)
        for (wanted, *required), excluded in lanes:
            allowed = wanted.at(rows)
            for table in required:
                allowed &= table.at(rows)
            for table in excluded:
                allowed &= ~table.at(rows)
            seen |= allowed
        mask[:, rows] = np.unpackbits(seen, axis=-1, count=keys).view(bool)
    return mask


def _packed(lane: Lane, shape: tuple[int, int, int]) -> _PackedLane:
    packed = _PackedLane([_wanted(lane, shape), _left_of(lane.stop, shape[2])], [])
    if lane.start.any():
        packed.excluded.append(_left_of(lane.start, shape[2]))
    for value, low, high in lane.bands:
        packed.required.append(_below(value, high, shape))
        packed.excluded.append(_below(value, low, shape))
    return packed


def _wanted(lane: Lane, shape: tuple[int, int, int]) -> _Table:
    """The keys that have a bit which the query wants."""
    size, _, keys = shape
    wants, item, number = _distinct_in_each_item(lane.wants, shape)
    rows = [
        np.packbits((lane.bits[:, None] & wants[:, some, None]) != 0, axis=-1)
        for some in chunks(0, wants.shape[1], _CELLS_AT_ONCE // (size * keys))
    ]
    return _Table(np.concatenate(rows, axis=1), item, number)


def _left_of(column: Array, keys: int) -> _Table:
    """The keys to the left of a column: a window on one of 8 lines of ones and then zeros."""
    width = -(-keys // 8)
    lines = np.packbits(np.arange(16 * width) < 8 * width + np.arange(8)[:, None], axis=-1)
    whole_bytes, further_bits = np.divmod(column, 8)
    return _Table(sliding_window_view(lines, width, axis=1), further_bits, width - whole_bytes)


def _below(value: Array, bound: Array, shape: tuple[int, int, int]) -> _Table:
    """The keys whose value is below a bound: those below the bound before, and a few more."""
    size, _, keys = shape
    bounds, item, number = _distinct_in_each_item(bound, shape)
    pairs = zip(bounds, np.broadcast_to(value, (size, keys)), strict=True)
    first_bound_above = np.array([own.searchsorted(values, "right") for own, values in pairs])
    key = np.arange(keys)
    words = np.zeros((size, bounds.shape[1] + 1, -(-keys // 64)), np.uint64)
    rows = words.view(np.uint8)[:, :, : -(-keys // 8)]
    bit = (128 >> key % 8).astype(np.uint8)
    np.bitwise_or.at(rows, (np.arange(size)[:, None], first_bound_above, key // 8), bit)
    for some in chunks(1, bounds.shape[1], _ROWS_AT_ONCE):
        part = words[:, some.start - 1 : some.stop]
        part[:] = np.bitwise_or.accumulate(part, axis=1)
    return _Table(rows, item, number)


def _distinct_in_each_item(
    column: Array, shape: tuple[int, int, int]
) -> tuple[Array, Array, Array]:
    """[B, n]: each item's values, rising, and the largest repeated; and where each query's is."""
    size, queries, _ = shape
    order = column.argsort(axis=1)
    ordered = np.take_along_axis(column, order, axis=1)
    rank = (np.diff(ordered, axis=1, prepend=ordered[:, :1]) != 0).cumsum(axis=1)
    distinct = ordered[:, -1:].repeat(rank.max() + 1, axis=1)
    np.put_along_axis(distinct, rank, ordered, axis=1)
    number = np.empty_like(rank)
    np.put_along_axis(number, order, rank, axis=1)
    item = np.broadcast_to(np.arange(size)[:, None], (size, queries))
    return np.broadcast_to(distinct, (size, distinct.shape[1])), item, number
