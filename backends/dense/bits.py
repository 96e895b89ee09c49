"""Writes a dense mask of any form: a bit for each cell, unpacked once all lanes are joined.

Rows that ask the same of the keys share one pattern, so few cells are ever compared.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perceive_graph.masks.tokens import Array, chunks
from perceive_graph.masks.visibility import Lane, Visibility

_CELLS_AT_ONCE = 2**22
_COMPARED_AT_ONCE = 2**18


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
    found = [_distinct(lane.bits, lane.wants, shape, lambda bits, wants: (bits & wants) != 0)]
    found.append(_before(lane.stop, shape[2]))
    if lane.start.any():
        found.append(_before(lane.start, shape[2])._replace(inverted=True))
    for value, low, high in lane.bands:
        if (high - 1 == low).all():
            found.append(_distinct(value, low, shape, np.equal))
        else:
            found.append(_distinct(value, low, shape, np.greater_equal))
            found.append(_distinct(value, high, shape, np.less))
    return found


def _distinct(
    of_keys: Array, of_queries: Array, shape: tuple[int, int, int], test: Callable[..., Array]
) -> _Lookup:
    size, _, keys = shape
    codes = of_queries.astype(np.int64) * size + np.arange(size)[:, None]
    ordered = np.sort(codes.ravel())
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    asked, items = (distinct // size).astype(np.int32)[:, None], distinct % size % len(of_keys)
    patterns = [
        np.packbits(test(of_keys[items[some]], asked[some]), axis=-1)
        for some in chunks(0, len(distinct), _COMPARED_AT_ONCE // keys)
    ]
    return _Lookup(np.concatenate(patterns), distinct.searchsorted(codes))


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
