"""Tells full, partial and empty blocks apart from summaries of their rows and keys.

Full and empty are certain. A block that the summaries leave open is partial, which is always
safe. So is a visible block that sticks out of the mask, as in torch's own block masks.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.backends.columns import OWN, Columns
from perceive_graph.plugins import Array, BindError, limits

_STRIP_CELLS = 2**18  # lanes x items x blocks classified at once
_SPARE_CUTS = 64
_LARGEST_BLOCK = 2**24
_SEEN, _HIDDEN = 1, 2  # flags: the block may hold a visible pair, and may hold a hidden one
_KINDS = np.array([_SEEN, _SEEN | _HIDDEN], np.uint8).reshape(2, 1, 1, 1)
_ALL_HIDDEN = np.full(8, _HIDDEN, np.uint8).view(np.uint64)[0]


class Strip(NamedTuple):
    """Some block rows of all items. Key blocks that are not listed are empty in all of them."""

    rows: slice
    key_blocks: Array  # increasing
    kinds: Array  # bool [2, B, rows, key_blocks]: which are full, and which partial


def block_shape(block_size: Any) -> tuple[int, int]:
    """The caller's `block_size` as queries and keys per block."""
    pair = block_size if isinstance(block_size, tuple | list) else (block_size, block_size)
    if len(pair) != 2 or not (_is_block_side(pair[0]) and _is_block_side(pair[1])):
        raise BindError(
            f"block_size must be an integer from 1 to {_LARGEST_BLOCK:,}, or a pair of them for "
            f"queries and keys, not {block_size!r}"
        )
    return int(pair[0]), int(pair[1])


def _is_block_side(side: Any) -> bool:
    return (type(side) is int or isinstance(side, np.integer)) and 1 <= int(side) <= _LARGEST_BLOCK


def block_counts(shape: tuple[int, int, int], block: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[1] // block[0]), -(-shape[2] // block[1])


def require_lists_fit(needed_bytes: int, advice: str) -> None:
    if needed_bytes >= limits.DENSE_BYTES:
        raise BindError(
            f"the block lists are past the limit of {limits.DENSE_BYTES // 2**30} GiB; {advice}"
        )


def classify(
    columns: Columns, block: tuple[int, int], by_shape: dict[Any, Any] | None = None
) -> Iterator[Strip]:
    """The blocks of the mask, from top to bottom, in strips of bounded size.

    `by_shape` is the visibility's, if the query columns are as it has them.
    """
    _, size, keys = columns.keys.shape
    if not size * keys * columns.queries.shape[2]:
        return
    by_shape = {} if by_shape is None else by_shape
    if ("pieces", block) not in by_shape:
        by_shape["pieces", block] = _Pieces(columns, block)
    pieces: _Pieces = by_shape["pieces", block]
    summary = _Summary(pieces, columns, block)
    height, width = len(pieces.first_piece) - 1, -(-keys // block[1])
    cells = max(1, _STRIP_CELLS // (size * (len(columns.lanes) + 1)))
    if height * width <= cells:
        yield summary.strip(slice(0, height), np.arange(width, dtype=np.int32))
        return
    # Each block within reach may take an entry in both directions.
    reach = pieces.last[0] - np.minimum(pieces.first[0], pieces.last[0])
    reach = reach.sum(axis=0, dtype=np.int64)
    reach = np.add.reduceat(reach, pieces.first_piece[:-1], axis=1).clip(max=width)
    require_lists_fit(8 * int(reach.sum()) * size // len(reach), "use larger blocks")
    top, step = 0, max(1, cells // width)
    while top < height:
        rows = slice(top, min(top + step, height))
        key_blocks = pieces.within_reach(rows)
        fitting = max(1, cells // max(1, len(key_blocks)))
        if fitting >= rows.stop - top:
            yield summary.strip(rows, key_blocks)
            top = rows.stop
        step = min(2 * step, max(1, fitting * 3 // 4))


class _Pieces:
    """Extremes over each piece: a stretch of rows within one block.

    Arrays that start with an axis of 2 hold what bounds the pairs that may be visible, and then
    what bounds those that are surely visible.
    """

    def __init__(self, columns: Columns, block: tuple[int, int]) -> None:
        _, queries, keys, lanes = columns
        count = len(lanes)
        # An empty interval moves past the last key, where it cannot widen the hull of its block.
        starts, stops = queries[1 : 1 + count], queries[1 + count : 1 + 2 * count]
        np.copyto(starts, keys.shape[2], where=stops <= starts)
        bounds, wants = queries[: len(queries) - count], queries[len(queries) - count :]
        borders = np.arange(0, queries.shape[2] + block[0], block[0])
        cuts = _cuts(wants, borders[:-1], block[0])
        self.first_piece = cuts.searchsorted(borders)
        self.ragged = queries.shape[2] % block[0] != 0

        self.bounds = _extremes(np.minimum, np.maximum, bounds, cuts)
        self.wants = _extremes(np.bitwise_or, np.bitwise_and, wants, cuts)
        # Intervals in key blocks, for the self edges and then each lane.
        first, last = self.bounds[:, : 1 + count], self.bounds[::-1, count : 1 + 2 * count].copy()
        np.add(self.bounds[::-1, OWN], 1, out=last[:, 0])
        if not last[1, 0].all():  # as unsigned, a missing self edge comes last
            least = np.minimum.reduceat(queries[OWN].view(np.uint32), cuts, axis=-1)
            first[0, 0] = np.minimum(least, keys.shape[2])
        first[1] += block[1] - 1
        last[0] += block[1] - 1
        narrow = np.min_scalar_type(keys.shape[2] // block[1] + 1)  # compares faster
        self.first, self.last = (
            (first // block[1]).astype(narrow),
            (last // block[1]).astype(narrow),
        )
        self.wants = self.wants.astype(np.min_scalar_type(int(self.wants.max(initial=0))))
        self._inside: tuple[Any, Array] | None = None

    def inside(self, rows: slice, at: Array) -> Array:
        """Which of these key blocks lie in each interval of the pieces of these block rows."""
        asked, known = (rows.start, rows.stop, at.tobytes()), self._inside
        if known is None or known[0] != asked:
            pieces = np.s_[..., self.first_piece[rows.start] : self.first_piece[rows.stop], None]
            known = self._inside = asked, (self.first[pieces] <= at) & (at < self.last[pieces])
        return known[1]

    def within_reach(self, rows: slice) -> Array:
        """The key blocks that lie in some lane's hull over these block rows."""
        pieces = slice(self.first_piece[rows.start], self.first_piece[rows.stop])
        first = self.first[0, ..., pieces].min(axis=(1, 2))
        last = self.last[0, ..., pieces].max(axis=(1, 2))
        ranges, end = [], 0
        for begin, stop in sorted(zip(first.tolist(), last.tolist(), strict=True)):
            ranges.append(np.arange(max(begin, end), stop, dtype=np.int32))
            end = max(end, stop)
        return np.concatenate(ranges)


class _Summary:
    """The pieces, with the like extremes over each key block."""

    def __init__(self, pieces: _Pieces, columns: Columns, block: tuple[int, int]) -> None:
        self.pieces, keys, self.lanes = pieces, columns.keys, columns.lanes
        edges = np.arange(0, keys.shape[2], block[1])
        words = [lane.bits for lane in self.lanes]
        word_count = max(words, default=-1) + 1
        self.bits = _extremes(np.bitwise_or, np.bitwise_and, keys[:word_count], edges)
        self.bits = self.bits.astype(pieces.wants.dtype)  # no row wants the bits that this drops
        if word_count > 1:
            self.bits = self.bits[:, words]
        if word_count < len(keys):
            self.values = _extremes(np.maximum, np.minimum, keys, edges)

    def strip(self, rows: slice, key_blocks: Array) -> Strip:
        first_piece = self.pieces.first_piece[rows.start : rows.stop + 1]
        pieces = np.s_[..., first_piece[0] : first_piece[-1], None]
        # Whole words of 8 flags let the pieces of a block merge 8 times as fast.
        width = len(key_blocks)
        at = np.zeros(width + -width % 8, self.pieces.first.dtype)
        at[:width] = key_blocks

        inside = self.pieces.inside(rows, at)
        allowed = (self.pieces.wants[pieces] & self.bits.take(at, axis=-1)[..., None, :]) != 0
        allowed &= inside[:, 1:]
        for number, lane in enumerate(self.lanes):
            for value, low, high in lane.bands:
                values = self.values[:, value].take(at, axis=-1)[..., None, :]
                allowed[:, number] &= self.pieces.bounds[:, low][pieces] <= values
                allowed[:, number] &= values[::-1] < self.pieces.bounds[::-1, high][pieces]
        maybe, surely = (np.logical_or.reduce(allowed, axis=1) | inside[:, 0]).view(np.uint64)
        flags = (maybe + surely + surely) ^ _ALL_HIDDEN
        flags = np.bitwise_or.reduceat(flags, first_piece[:-1] - first_piece[0], axis=1)
        if self.pieces.ragged and rows.stop == len(self.pieces.first_piece) - 1:
            flags[:, -1] |= _ALL_HIDDEN
        return Strip(rows, key_blocks, flags.view(np.uint8)[..., :width] == _KINDS)


def _extremes(one: np.ufunc, other: np.ufunc, columns: Array, cuts: Array) -> Array:
    both = np.empty((2, *columns.shape[:2], len(cuts)), np.int32)
    one.reduceat(columns, cuts, axis=-1, out=both[0])
    other.reduceat(columns, cuts, axis=-1, out=both[1])
    return both


def _cuts(wants: Array, borders: Array, block: int) -> Array:
    """Where pieces start: at each block, and around long runs of rows that want the same keys."""
    length = wants.shape[2]
    is_cut = np.empty(length + 1, bool)
    is_cut[0] = is_cut[-1] = True
    np.logical_or.reduce(wants[..., 1:] != wants[..., :-1], axis=(0, 1), out=is_cut[1:-1])
    changes = is_cut.nonzero()[0]
    if len(changes) == 2:
        return borders
    if len(changes) > _SPARE_CUTS:
        short = changes[1:] - changes[:-1] < block // 8
        needless = short[1:] & short[:-1]
        if len(needless) - np.count_nonzero(needless) > _SPARE_CUTS + len(borders):
            return borders
        is_cut[changes[1:-1]] = ~needless
    is_cut[borders] = True
    return is_cut[:-1].nonzero()[0]
