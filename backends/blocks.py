"""Tells full, partial and empty blocks apart from summaries of their rows and keys.

Full and empty are certain. A block that the summaries leave open is partial, which is always
safe. So is a visible block that sticks out of the mask, as in torch's own block masks.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.backends.columns import OWN, Columns, find_borders
from perceive_graph.plugins import Array, BindError, limits

_CELLS_AT_ONCE = 2**18  # lanes x items x blocks
_SPARE_CUTS = 64
_LARGEST_BLOCK = 2**24
# Each summary comes twice, along its first axis: for pairs that may be visible, and surely are.
_MAYBE, _SURELY = 0, 1


class BlockRows(NamedTuple):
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


def classify(columns: Columns, block: tuple[int, int]) -> Iterator[BlockRows]:
    """The blocks of the mask, from top to bottom, a bounded number at a time."""
    _, size, keys = columns.keys.shape
    if not size * keys * columns.queries.shape[2]:
        return
    rows_summary, keys_summary = _RowSummary(columns, block), _KeySummary(columns, block)
    height, width = len(rows_summary.first_piece) - 1, -(-keys // block[1])
    cells = max(1, _CELLS_AT_ONCE // (size * (len(columns.lanes) + 1)))
    if height * width > cells:
        # Each block within reach may take an entry in both directions.
        require_lists_fit(8 * rows_summary.count_within_reach(size, width), "use larger blocks")
    top, step = 0, max(1, cells // width)
    while top < height:
        rows = slice(top, min(top + step, height))
        key_blocks = np.arange(width) if step >= height else rows_summary.within_reach(rows)
        fitting = max(1, cells // max(1, len(key_blocks)))
        if fitting >= rows.stop - top:
            yield BlockRows(rows, key_blocks, _kinds(rows_summary, keys_summary, rows, key_blocks))
            top = rows.stop
        step = min(2 * step, max(1, fitting * 3 // 4))


class _RowSummary:
    """Extremes over each piece, which is a stretch of rows within one block.

    `first` and `last` are intervals of key blocks, for the self edges and then for each lane.
    """

    def __init__(self, columns: Columns, block: tuple[int, int]) -> None:
        lanes, queries, keys = len(columns.lanes), columns.queries, columns.keys.shape[2]
        starts, stops = queries[1 : 1 + lanes], queries[1 + lanes : 1 + 2 * lanes]
        # An empty interval moves past the last key, where it cannot widen the hull of its block.
        np.copyto(starts, keys, where=stops <= starts)
        bounds, wants = queries[: len(queries) - lanes], queries[len(queries) - lanes :]
        borders = np.arange(0, queries.shape[2] + block[0], block[0])
        cuts = _cuts(wants, borders[:-1], block[0])
        self.first_piece = cuts.searchsorted(borders)  # of each block row, and then their number
        self.sticks_out = queries.shape[2] % block[0] != 0
        self.least, self.most = extremes = _extremes(np.minimum, np.maximum, bounds, cuts)
        wants = _extremes(np.bitwise_or, np.bitwise_and, wants, cuts)
        self.wants = _narrowed(wants, wants.max(initial=0))

        first, last = extremes[:, : 1 + lanes].copy(), extremes[::-1, lanes : 1 + 2 * lanes].copy()
        last[:, 0] = extremes[::-1, OWN] + 1
        if (self.least[OWN] < 0).any():
            own = np.where(queries[OWN] < 0, keys, queries[OWN])
            first[:, 0] = _extremes(np.minimum, np.maximum, own[None], cuts)[:, 0]
        first[_SURELY] += block[1] - 1
        last[_MAYBE] += block[1] - 1
        self.first = _narrowed(first // block[1], keys // block[1] + 1)
        self.last = _narrowed(last // block[1], keys // block[1] + 1)

    def pieces(self, rows: slice) -> slice:
        return slice(self.first_piece[rows.start], self.first_piece[rows.stop])

    def within_reach(self, rows: slice) -> Array:
        """The key blocks that lie in some lane's hull over these block rows."""
        first = self.first[_MAYBE, ..., self.pieces(rows)].min(axis=(1, 2))
        last = self.last[_MAYBE, ..., self.pieces(rows)].max(axis=(1, 2))
        ranges, end = [], 0
        for begin, stop in sorted(zip(first.tolist(), last.tolist(), strict=True)):
            ranges.append(np.arange(max(begin, end), stop))
            end = max(end, stop)
        return np.concatenate(ranges)

    def count_within_reach(self, size: int, width: int) -> int:
        """At most how many blocks of all items are not empty."""
        reach = (self.last[_MAYBE].astype(np.int64) - self.first[_MAYBE]).clip(0).sum(axis=0)
        reach = np.add.reduceat(reach, self.first_piece[:-1], axis=1).clip(max=width)
        return int(reach.sum()) * size // len(reach)


class _KeySummary:
    """Extremes over each block of keys."""

    def __init__(self, columns: Columns, block: tuple[int, int]) -> None:
        self.lanes = columns.lanes
        edges = np.arange(0, columns.keys.shape[2], block[1])
        words = [lane.bits for lane in self.lanes]
        bits = columns.keys[: max(words, default=-1) + 1]
        summary = _extremes(np.bitwise_or, np.bitwise_and, bits, edges)
        self.bits = _narrowed(summary, summary.max(initial=0))[:, words]
        if len(bits) < len(columns.keys):
            self.least, self.most = _extremes(np.minimum, np.maximum, columns.keys, edges)


def _kinds(queries: _RowSummary, keys: _KeySummary, rows: slice, key_blocks: Array) -> Array:
    def by_piece(summary: Array) -> Array:
        return summary[..., queries.pieces(rows), None]

    def by_key_block(summary: Array) -> Array:
        return summary.take(key_blocks, axis=-1)[..., None, :]

    at = key_blocks.astype(queries.first.dtype)
    inside = (by_piece(queries.first) <= at) & (at < by_piece(queries.last))
    allowed = (by_piece(queries.wants) & by_key_block(keys.bits)) != 0
    allowed &= inside[:, 1:]
    for number, lane in enumerate(keys.lanes):
        for value, low, high in lane.bands:
            least, most = by_key_block(keys.least[value]), by_key_block(keys.most[value])
            allowed[_MAYBE, number] &= by_piece(queries.least[low]) <= most
            allowed[_MAYBE, number] &= least < by_piece(queries.most[high])
            allowed[_SURELY, number] &= by_piece(queries.most[low]) <= least
            allowed[_SURELY, number] &= most < by_piece(queries.least[high])
    by_pieces = allowed.any(axis=1) | inside[:, 0]

    # The pieces of a block row join many times faster as bits.
    maybe, surely = np.packbits(by_pieces, axis=-1)
    heads = queries.first_piece[rows] - queries.first_piece[rows.start]
    full = np.bitwise_and.reduceat(surely, heads, axis=1)
    if queries.sticks_out and rows.stop == len(queries.first_piece) - 1:
        full[:, -1] = 0
    partial = np.bitwise_or.reduceat(maybe, heads, axis=1) & ~full
    return np.unpackbits(np.array([full, partial]), axis=-1, count=len(at)).view(bool)


def _narrowed(summary: Array, largest: int) -> Array:
    """In as few bytes as hold the largest entry, since those compare faster."""
    return summary.astype(np.min_scalar_type(largest))


def _extremes(one: np.ufunc, other: np.ufunc, columns: Array, cuts: Array) -> Array:
    both = np.empty((2, *columns.shape[:2], len(cuts)), np.int32)
    one.reduceat(columns, cuts, axis=-1, out=both[0])
    other.reduceat(columns, cuts, axis=-1, out=both[1])
    return both


def _cuts(wants: Array, borders: Array, block: int) -> Array:
    """Where pieces start: at each block, and where rows begin to want other keys.

    If such changes are many, only those beside a long run count; if those are many too, none do.
    """
    is_cut = find_borders(wants)
    (changes,) = is_cut.nonzero()
    if len(changes) > _SPARE_CUTS:
        is_short = np.diff(changes) < block // 8
        beside_a_long_run = ~(is_short[1:] & is_short[:-1])
        if np.count_nonzero(beside_a_long_run) > _SPARE_CUTS + len(borders):
            return borders
        is_cut[changes[1:-1]] = beside_a_long_run
    is_cut[borders] = True
    return is_cut[:-1].nonzero()[0]
