"""Finds the parts of a mask that are plain causal or unmasked attention over some of the keys."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from perceive_graph.plugins import Array, Lane, Visibility

# Neither is measured. A piece's keys are copied, which only many rows can repay.
FEWEST_ROWS = 512  # at least 2: FlashAttention treats a call of single rows differently
MOST_COPIES = 4  # of one key; this bounds memory, and the roundings in the key's gradient
_MOST_PIECES = 65535  # the height of a CUDA grid

Kind: TypeAlias = Literal["causal", "unmasked"]
_KEYS_GAINED: dict[Kind, int] = {"unmasked": 0, "causal": 1}  # from one row to the next


class Piece(NamedTuple):
    """Whole rows of one item. The last row sees just `keys`.

    If the piece is causal, each row before it sees one key fewer. Otherwise all see the same.
    """

    kind: Kind
    item: int
    rows: Array
    keys: Array


def kind_of_whole(visibility: Visibility) -> Kind | None:
    """The kind of the mask, if it is one piece of all rows and all keys in every item."""
    _, queries, keys = visibility.shape
    if len(visibility.lanes) != 1 or not visibility.valid.all():
        return None
    start, stop, wants, bits, bands = visibility.lanes[0]
    wants_all = (wants & np.bitwise_and.reduce(bits, axis=1, keepdims=True)).all()
    if bands or not wants_all or (start > 0).any() or (visibility.own >= stop).any():
        return None
    if (stop >= keys).all():
        return "unmasked"
    if queries <= keys and (stop == np.arange(keys - queries, keys) + 1).all():
        return "causal"
    return None


def large_pieces(visibility: Visibility) -> list[Piece]:
    """Pieces that share no rows. The longest stretches of rows get the first claim to the keys."""
    size, queries, keys = visibility.shape
    if queries < FEWEST_ROWS:
        return []
    pieces, copies = [], np.zeros((size, keys), np.int32)
    for item, rows in sorted(_stretches(visibility), key=lambda stretch: -len(stretch[1])):
        for piece in _pieces_in(visibility, item, rows):
            if copies[item, piece.keys].max() < MOST_COPIES:
                copies[item, piece.keys] += 1
                pieces.append(piece)
    return pieces[:_MOST_PIECES]


def _stretches(visibility: Visibility) -> Iterator[tuple[int, Array]]:
    """Long runs of an item's valid rows in which nothing changes, except that stops may grow.

    So each row of a stretch sees, through the lanes, all that the row before it sees.
    """
    items, rows = visibility.valid.nonzero()

    def at_rows(column: Array) -> Array:
        return np.broadcast_to(column, visibility.valid.shape)[visibility.valid]

    breaks = items[1:] != items[:-1]
    for whole in visibility.lanes:
        lane = whole.map(at_rows, lambda column: column)
        in_use = (lane.wants != 0) & (lane.start < lane.stop)
        changes = lane.stop[1:] < lane.stop[:-1]
        for column in lane.start, lane.wants, *(end for band in lane.bands for end in band[1:]):
            changes |= column[1:] != column[:-1]
        breaks |= in_use[:-1] & changes
        breaks |= in_use[:-1] != in_use[1:]
    for begin, end in _long_runs(~breaks):
        yield int(items[begin]), rows[begin:end]


def _pieces_in(visibility: Visibility, item: int, rows: Array) -> Iterator[Piece]:
    def of_item(column: Array) -> Array:
        its: Array = column[item if len(column) > 1 else 0]
        return its

    lanes = [lane.map(lambda column: of_item(column)[rows], of_item) for lane in visibility.lanes]
    keys, arrivals = _arrivals(lanes)
    if not len(keys):
        return
    # A row cannot be in a piece if it sees nothing, or if only its self edge shows it some key.
    own = of_item(visibility.own)[rows]
    place = keys.searchsorted(own).clip(max=len(keys) - 1)
    is_free = (own < 0) | ((keys[place] == own) & (arrivals[place] <= np.arange(len(rows))))
    counts = np.bincount(arrivals, minlength=len(rows)).cumsum()
    is_free &= counts > 0
    keys = keys[arrivals.argsort(kind="stable")]  # now row r sees `keys[: counts[r]]`
    for kind, gained in _KEYS_GAINED.items():
        for begin, end in _long_runs((np.diff(counts) == gained) & is_free[1:] & is_free[:-1]):
            is_free[begin:end] = False
            yield Piece(kind, item, rows[begin:end], keys[: counts[end - 1]])


def _arrivals(lanes: list[Lane]) -> tuple[Array, Array]:
    """The keys that a stretch sees through its lanes, in order, and the first row to see each."""
    keys, arrivals = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for lane in lanes:
        last_row = lane.map(lambda column: column[-1], lambda column: column)
        if last_row.wants:
            key = np.arange(max(last_row.start, 0), min(last_row.stop, len(lane.bits)))
            key = key[last_row.allows(lambda value: value, itemgetter(key), key)]
            keys.append(key)
            arrivals.append(lane.stop.searchsorted(key, side="right"))
    key, arrival = np.concatenate(keys), np.concatenate(arrivals)
    order = np.lexsort((arrival, key))
    distinct, earliest = np.unique(key[order], return_index=True)
    return distinct, arrival[order[earliest]]


def _long_runs(joins_next: Array) -> list[tuple[int, int]]:
    """The ranges of at least `FEWEST_ROWS` rows in which each row joins the next."""
    ends = np.append(np.flatnonzero(~joins_next), len(joins_next)) + 1
    begins = np.append(0, ends[:-1])
    is_long = ends - begins >= FEWEST_ROWS
    return list(zip(begins[is_long].tolist(), ends[is_long].tolist(), strict=True))
