"""The mask in the form that the planner works on: for each row, a few runs in one list of keys."""

from typing import NamedTuple

import numpy as np

from perceive_graph.plugins import Array, Band, Visibility

NOWHERE = 2**30


class Strands(NamedTuple):
    """A strand is one bit of one lane. Counting only its own keys, padding leaves no gaps.

    Rows and keys are numbered across items, as `item * length + column`. Row r sees
    `keys[first[s, r] : beyond[s, r]]` of each strand s, where the strand's bands agree.
    """

    rows: Array  # the valid rows that may see something
    keys: Array  # the keys of one strand after the other
    first: Array  # [strands, rows]; NOWHERE if the run is empty, so that a hull ignores it
    beyond: Array  # 0 if the run is empty
    own: Array  # [rows]: the row's own key unless a strand is sure to hold it, or -1
    bands: tuple[tuple[Band, ...], ...]  # values by key number, bounds by place in `rows`
    length: int  # of an item's keys

    def take(self, order: Array) -> "Strands":
        bands = tuple(
            tuple(Band(value, low[order], high[order]) for value, low, high in each)
            for each in self.bands
        )
        first, beyond = self.first.take(order, axis=1), self.beyond.take(order, axis=1)
        rows, own = self.rows[order], self.own[order]
        return Strands(rows, self.keys, first, beyond, own, bands, self.length)

    def extent(self) -> tuple[Array, Array]:
        """The lowest and the highest key that each row may see."""
        some = self.beyond > 0
        lowest = np.where(some, self.keys.take(self.first, mode="clip"), NOWHERE)
        highest = np.where(some, self.keys.take(self.beyond - 1, mode="clip"), -1)
        return (
            np.minimum(lowest.min(0, initial=NOWHERE), np.where(self.own < 0, NOWHERE, self.own)),
            np.maximum(highest.max(0, initial=-1), self.own),
        )


def strands_of(visibility: Visibility) -> Strands:
    size, queries, length = visibility.shape
    rows = visibility.valid.ravel().nonzero()[0]
    base = rows // max(1, queries) * length

    def at_rows(column: Array) -> Array:
        return np.broadcast_to(column, (size, queries)).ravel()[rows]

    def at_keys(column: Array) -> Array:
        return np.broadcast_to(column, (size, length)).ravel()

    own = at_rows(visibility.own)
    own = np.where(own < 0, -1, own + base)
    keys, firsts, beyonds, bands = [np.zeros(1, np.int64)], [], [], []
    listed: dict[tuple[int, int], tuple[Array, Array]] = {}
    total = 1
    for whole in visibility.lanes:
        lane = whole.map(at_rows, at_keys)
        start, stop = np.minimum(lane.start, length) + base, np.maximum(lane.stop, 0) + base
        wanted = int(np.bitwise_or.reduce(lane.wants))
        for bit in (1 << place for place in range(wanted.bit_length()) if wanted >> place & 1):
            if (id(whole.bits), bit) not in listed:
                member = (lane.bits & bit) != 0
                rank = np.concatenate([[total], member]).cumsum(dtype=np.int32)
                listed[id(whole.bits), bit] = np.append(member, False), rank
                keys.append(member.nonzero()[0])
                total += len(keys[-1])
            member, rank = listed[id(whole.bits), bit]
            first, beyond = rank[start], rank[stop]
            some = ((lane.wants & bit) != 0) & (first < beyond)
            if some.any():
                firsts.append(np.where(some, first, NOWHERE))
                beyonds.append(beyond * some)
                bands.append(lane.bands)
                held = some & member[own] & (start <= own) & (own < stop)
                for value, low, high in lane.bands:
                    held &= (low <= value[own]) & (value[own] < high)
                own = np.where(held, -1, own)
    shape = len(firsts), len(rows)
    first, beyond = (np.array(each, np.int32).reshape(shape) for each in (firsts, beyonds))
    strands = Strands(rows, np.concatenate(keys), first, beyond, own, tuple(bands), length)
    seeing = beyond.any(axis=0) | (own >= 0)
    return strands if seeing.all() else strands.take(seeing.nonzero()[0])
