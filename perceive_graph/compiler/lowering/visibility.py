"""The form that back ends read: a mask in memory linear in its length.

A query sees a key if any lane allows it, or if the key is the query's `own`. Columns are int32
and have one row per item, or a single row where all items agree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.lowering.tokens import Array


class Band(NamedTuple):
    """A comparison that no interval of columns expresses: `low[q] <= value[k] < high[q]`."""

    value: Any
    low: Any
    high: Any


class Lane(NamedTuple):
    """Allows key k to query q if `start[q] <= k < stop[q]`, `wants[q] & bits[k]`, and all bands.

    Each bit stands for one set of keys, such as the image tokens. Padding keys have no bits.
    A row takes no part in the lane if it wants nothing or if `stop <= start`.
    """

    start: Any
    stop: Any
    wants: Any
    bits: Any  # always one row per item; lanes mostly share one array
    bands: tuple[Band, ...] = ()

    def allows(self, at_query: Callable[[Any], Any], at_key: Callable[[Any], Any], key: Any) -> Any:
        """The lane's part of the mask, given how to read a column at the queries and the keys.

        It uses operators only, so it serves NumPy, torch and a traced `mask_mod` alike.
        """
        allowed = (at_query(self.wants) & at_key(self.bits)) != 0
        allowed = allowed & (at_query(self.start) <= key) & (key < at_query(self.stop))
        for band in self.bands:
            value = at_key(band.value)
            allowed = allowed & (at_query(band.low) <= value) & (value < at_query(band.high))
        return allowed

    def map(self, on_query: Callable[[Any], Any], on_key: Callable[[Any], Any]) -> "Lane":
        """The lane with one function applied to its query columns and one to its key columns."""
        bands = tuple(Band(on_key(v), on_query(low), on_query(high)) for v, low, high in self.bands)
        start, stop, wants = on_query(self.start), on_query(self.stop), on_query(self.wants)
        return Lane(start, stop, wants, on_key(self.bits), bands)


@dataclass(frozen=True, eq=False)
class Visibility:
    shape: tuple[int, int, int]  # items, queries, keys
    lanes: tuple[Lane, ...]
    own: Array  # the key that each query sees through its self edge, or -1
    valid: Array  # bool [B, queries]: which queries are not padding
    valid_keys: Array  # bool [B, keys]
    # Shared by batches whose query columns are the same, for work that reads only those.
    by_shape: dict[Any, Any] | None = None

    def tile(self, items: slice, queries: slice | Array, keys: slice = slice(None)) -> Array:
        """A part of the mask, as bool [items, queries, keys]."""

        def rows(column: Array) -> Array:
            return column[items] if len(column) > 1 else column

        def at_query(column: Array) -> Array:
            return rows(column)[:, queries, None]

        key = np.arange(*keys.indices(self.shape[2]), dtype=np.int32)
        seen: Array = np.zeros((*self.valid[items, queries].shape, len(key)), bool)
        seen |= at_query(self.own) == key
        for lane in self.lanes:
            seen |= lane.allows(at_query, lambda column: rows(column)[:, None, keys], key)
        return seen

    def of_queries(self, columns: Array) -> "Visibility":
        """Some rows of the mask. `columns` is [B, n] or [1, n]; -1 adds a row that sees nothing."""
        present = columns >= 0

        def pick(column: Array) -> Array:
            return _gather(column, columns) * present

        lanes = tuple(lane.map(pick, lambda column: column) for lane in self.lanes)
        shape = self.shape[0], columns.shape[1], self.shape[2]
        return Visibility(shape, lanes, pick(self.own + 1) - 1, pick(self.valid), self.valid_keys)

    def row(self, number: int) -> "Visibility":
        def pick(column: Array) -> Array:
            return column[:, number, None]

        lanes = tuple(lane.map(pick, lambda column: column) for lane in self.lanes)
        return Visibility(
            (self.shape[0], 1, self.shape[2]),
            lanes,
            pick(self.own),
            pick(self.valid),
            self.valid_keys,
        )

    def of_keys(self, columns: Array) -> "Visibility":
        """Some columns of the mask, in increasing order. A -1 at the end adds a hidden key."""
        size, queries, keys = self.shape
        kept = np.zeros((len(columns), keys + 2), np.int32)
        np.put_along_axis(kept, np.where(columns >= 0, columns + 1, keys + 1), 1, axis=1)
        before = kept.cumsum(axis=1, dtype=np.int32)

        lanes = []
        picked: dict[int, Array] = {}
        for lane in self.lanes:
            lane = lane.map(
                lambda column: column,
                lambda c: picked.setdefault(id(c), _gather(c, columns) * (columns >= 0)),
            )
            start, stop = _gather(before, lane.start), _gather(before, lane.stop)
            lanes.append(lane._replace(start=start, stop=stop))
        own = np.where(_gather(kept, self.own + 1), _gather(before, self.own), -1)
        valid_keys = _gather(self.valid_keys, columns) & (columns >= 0)
        return Visibility(
            (size, queries, columns.shape[1]), tuple(lanes), own, self.valid, valid_keys
        )


def _gather(column: Array, at: Array) -> Array:
    return column[:, at[0]] if len(at) == 1 else np.take_along_axis(column, at, axis=1)
