"""Writes a dense mask of any form: a bit for each cell, unpacked once all lanes are joined.

Rows that ask the same of the keys share one pattern, so few cells are ever compared.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perceive_graph.plugins import Array, Band, Lane, Visibility, chunks

_CELLS_AT_ONCE = 2**22
_COMPARED_AT_ONCE = 2**18
_APART = 2**33  # twice the range of a column


class _Lookup(NamedTuple):
    """Row q of item b has the bits `patterns[numbers[b, q]]`, or all but those."""

    patterns: Array
    numbers: Array
    inverted: bool = False


def write_bits(visibility: Visibility) -> Array:
    size, queries, keys = visibility.shape
    lanes = [_lookups(lane, visibility.shape) for lane in visibility.lanes]
    if size * queries * keys <= 4 * _CELLS_AT_ONCE:
        return _rows(lanes, (size, queries, keys), slice(None))
    mask = np.empty(visibility.shape, bool)
    for rows in chunks(0, queries, _CELLS_AT_ONCE // (size * keys)):
        mask[:, rows] = _rows(lanes, (size, rows.stop - rows.start, keys), rows)
    return mask


def _rows(lanes: list[list[_Lookup]], shape: tuple[int, int, int], rows: slice) -> Array:
    seen = np.zeros((*shape[:2], -(-shape[2] // 8)), np.uint8)
    for (patterns, numbers, _), *others in lanes:
        allowed = patterns[numbers[:, rows]]
        for patterns, numbers, inverted in others:
            bits = patterns[numbers[:, rows]]
            allowed &= ~bits if inverted else bits
        seen |= allowed
    return np.unpackbits(seen, axis=-1, count=shape[2]).view(bool)


def _lookups(lane: Lane, shape: tuple[int, int, int]) -> list[_Lookup]:
    """The lane allows the bits that all of these have. The first has a row for every item."""
    found = [_wanted(lane, shape), _before(lane.stop, shape[2])]
    if lane.start.any():
        found.append(_before(lane.start, shape[2])._replace(inverted=True))
    return found + [lookup for band in lane.bands for lookup in _between(band, shape)]


def _wanted(lane: Lane, shape: tuple[int, int, int]) -> _Lookup:
    codes = _by_item(lane.wants, shape[0])
    distinct = _distinct(codes)
    wants, items = (distinct % _APART).astype(np.int32)[:, None], distinct // _APART
    patterns = [
        np.packbits((lane.bits[items[some]] & wants[some]) != 0, axis=-1)
        for some in chunks(0, len(distinct), _COMPARED_AT_ONCE // shape[2])
    ]
    return _Lookup(np.concatenate(patterns), distinct.searchsorted(codes))


def _between(band: Band, shape: tuple[int, int, int]) -> list[_Lookup]:
    """Each bound has the keys below it: those of the bound before, and a few more."""
    size, _, keys = shape
    values, lows, highs = (_by_item(column, size) for column in band)
    bounds = _distinct(np.concatenate((lows, highs)))
    key, width = np.arange(keys), -(-keys // 64) * 8
    table = np.zeros((len(bounds) + 1, width), np.uint8)
    places = bounds.searchsorted(values, side="right") * width + (key >> 3)
    bits = np.broadcast_to((128 >> (key & 7)).astype(np.uint8), places.shape)
    np.add.at(table.ravel(), places.ravel(), bits.ravel())
    # An item's keys all go again where the bounds of the next begin. No sum carries a bit.
    words = table.view(np.uint64)
    every = np.packbits(np.arange(8 * width) < keys, axis=-1).view(np.uint64)
    words[bounds.searchsorted(np.arange(size) * _APART + _APART // 2)] -= every
    np.cumsum(words, axis=0, out=words)
    below = table[:, : -(-keys // 8)]
    return [
        _Lookup(below, bounds.searchsorted(highs)),
        _Lookup(below, bounds.searchsorted(lows), True),
    ]


def _by_item(column: Array, size: int) -> Array:
    """[size, n] codes that sort by item, and then as the column's values do."""
    codes: Array = column + np.arange(size)[:, None] * _APART
    return codes


def _distinct(codes: Array) -> Array:
    ordered = np.sort(codes.ravel())  # several times quicker than `unique`
    distinct: Array = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return distinct


def _before(columns: Array, keys: int) -> _Lookup:
    """For each row, the keys to the left of its column."""
    width = -(-keys // 8)
    columns = np.minimum(np.maximum(columns, 0), keys)
    return _Lookup(_steps(width), (columns & 7) * (2 * width) + width - (columns >> 3))


@lru_cache(maxsize=16)
def _steps(width: int) -> Array:
    """Overlapping views of eight lines of ones and then zeros, which end at each bit of a byte."""
    lines = np.packbits(np.arange(16 * width) < 8 * width + np.arange(8)[:, None], axis=-1)
    return np.ndarray((15 * width + 1, width), np.uint8, lines, strides=(1, 1))
