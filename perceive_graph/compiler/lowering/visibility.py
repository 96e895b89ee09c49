"""The form that back ends read: a mask in memory linear in its length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.support.arrays import Array


class Band(NamedTuple):
    """A comparison that no interval of columns expresses: `low[q] <= value[k] < high[q]`.

    >>> spec = pg.loads("{layout: [a], rules: [a sees a where key.pos % 2 == query.pos % 2]}")
    >>> [band] = spec.bind(a=4).visibility.lanes[0].bands
    >>> band.value.tolist(), band.low.tolist(), band.high.tolist()
    ([[0, 1, 0, 1]], [[0, 1, 0, 1]], [[1, 2, 1, 2]])
    """

    value: Any
    low: Any
    high: Any


class Lane(NamedTuple):
    """Allows key k to query q if `start[q] <= k < stop[q]`, `wants[q] & bits[k]`, and all bands.

    Each bit stands for one set of keys, such as the image tokens. Padding keys have no bits.
    A row takes no part in the lane if it wants nothing or if `stop <= start`. No entry is negative.

    >>> [lane] = pg.load("sliding_window", window=2).bind(text=4).visibility.lanes
    >>> lane.start.tolist(), lane.stop.tolist()
    ([[0, 0, 1, 2]], [[1, 2, 3, 4]])
    """

    start: Any
    stop: Any
    wants: Any
    bits: Any  # always one row per item; lanes mostly share one array
    bands: tuple[Band, ...] = ()

    def allows(self, at_query: Callable[[Any], Any], at_key: Callable[[Any], Any], key: Any) -> Any:
        """The lane's part of the mask. It uses operators only, so it serves any array library.

        Args:
            at_query: Reads a column of the lane at the queries, shaped to broadcast.
            at_key: The same at the keys.
            key: The keys' numbers.

        >>> [lane] = pg.load("causal").bind(text=3).visibility.lanes
        >>> bool(lane.allows(lambda column: column[0, 1], lambda column: column[0, 2], 2))
        False
        """
        allowed = (at_query(self.wants) & at_key(self.bits)) != 0
        allowed = allowed & (at_query(self.start) <= key) & (key < at_query(self.stop))
        for band in self.bands:
            value = at_key(band.value)
            allowed = allowed & (at_query(band.low) <= value) & (value < at_query(band.high))
        return allowed

    def map(self, on_query: Callable[[Any], Any], on_key: Callable[[Any], Any]) -> "Lane":
        """The lane with `on_query` applied to its query columns, and `on_key` to its key columns.

        >>> [lane] = pg.load("causal").bind(text=3).visibility.lanes
        >>> lane.map(torch.from_numpy, torch.from_numpy).stop
        tensor([[1, 2, 3]], dtype=torch.int32)
        """
        bands = tuple(Band(on_key(v), on_query(low), on_query(high)) for v, low, high in self.bands)
        start, stop, wants = on_query(self.start), on_query(self.stop), on_query(self.wants)
        return Lane(start, stop, wants, on_key(self.bits), bands)

    def of_items(self, items: slice) -> "Lane":
        """The lane of a slice of the items.

        >>> [lane] = pg.load("causal").bind(text=pg.from_lengths([3, 2])).visibility.lanes
        >>> lane.of_items(slice(1, 2)).bits.tolist()
        [[1, 1, 0]]
        """
        return self.map(lambda column: _rows(column, items), lambda column: _rows(column, items))


@dataclass(frozen=True, eq=False)
class Visibility:
    """A query sees a key if any lane allows it, or if the key is the query's `own`.

    Columns are int32 and have one row per item, or a single row where all items agree.

    >>> pg.load("causal").bind(text=pg.from_lengths([3, 2])).visibility.shape
    (2, 3, 3)
    """

    shape: tuple[int, int, int]  # items, queries, keys
    lanes: tuple[Lane, ...]
    own: Array  # the key that each query sees through its self edge, or -1
    valid: Array  # bool [B, queries]: which queries are not padding
    valid_keys: Array  # bool [B, keys]

    def tile(self, items: slice, queries: slice | Array, keys: slice = slice(None)) -> Array:
        """The part of the mask that three slices name, as bool [items, queries, keys].

        >>> pg.load("causal").bind(text=3).visibility.tile(slice(None), slice(1, 2)).tolist()
        [[[True, True, False]]]
        """

        def at_query(column: Array) -> Array:
            return _rows(column, items)[:, queries, None]

        def at_key(column: Array) -> Array:
            return _rows(column, items)[:, None, keys]

        key = np.arange(*keys.indices(self.shape[2]), dtype=np.int32)
        seen: Array = np.zeros((*self.valid[items, queries].shape, len(key)), bool)
        seen |= at_query(self.own) == key
        for lane in self.lanes:
            seen |= lane.allows(at_query, at_key, key)
        return seen

    def of_queries(self, columns: Array) -> "Visibility":
        """Some rows of the mask. `columns` is [B, n] or [1, n]; -1 adds a row that sees nothing.

        >>> pg.load("causal").bind(text=3).visibility.of_queries(torch.tensor([[2]]).numpy()).shape
        (1, 1, 3)
        """

        def pick(column: Array) -> Array:
            return _gather(column, columns)

        lanes = tuple(lane.map(pick, lambda column: column) for lane in self.lanes)
        shape = self.shape[0], columns.shape[1], self.shape[2]
        return Visibility(shape, lanes, pick(self.own + 1) - 1, pick(self.valid), self.valid_keys)

    def of_keys(self, columns: Array) -> "Visibility":
        """Some keys. `columns` is [B, n] or [1, n] and rises; -1 at its end adds a hidden key.

        >>> pg.load("causal").bind(text=3).visibility.of_keys(torch.tensor([[0, 2]]).numpy()).own
        array([[ 0, -1,  1]], dtype=int32)
        """
        size, queries, keys = self.shape
        is_kept = np.zeros((len(columns), keys + 1), bool)  # a -1 lands in the spare last column
        np.put_along_axis(is_kept, columns, True, axis=1)
        kept_before = np.zeros((len(columns), keys + 1), np.int32)
        np.cumsum(is_kept[:, :-1], axis=1, out=kept_before[:, 1:])
        picked: dict[int, Array] = {}

        def pick(column: Array) -> Array:
            """Lanes that share a column go on sharing it."""
            if id(column) not in picked:
                picked[id(column)] = _gather(column, columns)
            return picked[id(column)]

        lanes = tuple(
            lane.map(lambda column: column, pick)._replace(
                start=_gather(kept_before, lane.start), stop=_gather(kept_before, lane.stop)
            )
            for lane in self.lanes
        )
        own = np.where(_gather(is_kept, self.own), _gather(kept_before, self.own), -1)
        shape = size, queries, columns.shape[1]
        return Visibility(shape, lanes, own, self.valid, pick(self.valid_keys))


def _rows(column: Array, items: slice) -> Array:
    return column[items] if len(column) > 1 else column


def _gather(column: Array, at: Array) -> Array:
    """Each item's entries at its own places, and 0 where the place is -1."""
    if not column.shape[1]:
        column = np.zeros((len(column), 1), column.dtype)
    picked = column[:, at[0]] if len(at) == 1 else np.take_along_axis(column, at, axis=1)
    return np.asarray(picked * (at >= 0))
