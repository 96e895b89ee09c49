"""Lists the keys that each group of rows sees."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from perceive_graph.backends.attention.strands import Strands
from perceive_graph.compiler.lowering.intervals import OrderedKeys
from perceive_graph.plugins import Array, Band, chunks

_KEYS_AT_ONCE = 2**16


class Group(NamedTuple):
    rows: Array
    keys: Array  # every key that one of the rows sees, in order
    shared: Array  # bool per key: all the rows are sure to see it
    causal: bool  # the last row sees all the keys, and each earlier row one fewer


class _Bounds(NamedTuple):
    """For each group, the ranges of a value that some of its rows allow, and that all do."""

    value: Array | None  # by key; None for the key's place in `Strands.keys`
    some: tuple[Array, Array]
    every: tuple[Array, Array]


def with_keys(strands: Strands, heads: Array, causal: bool) -> list[Group]:
    """The groups that begin at `heads`, less those that see nothing."""
    counts = np.diff(heads, append=len(strands.rows))
    # Stable sorts are quick on sorted runs.
    code = np.sort(np.concatenate(list(_codes(strands, heads, counts))), kind="stable")
    code = code[np.append(True, (code[1:] ^ code[:-1]) > 1)[: len(code)]]
    key, shared = (code & 0xFFFFFFFF) >> 1, code & 1 == 0
    cuts = code.searchsorted(np.arange(len(heads) + 1) << 32).tolist()
    return [
        Group(strands.rows[head : head + count], key[begin:end], shared[begin:end], causal)
        for head, count, begin, end in zip(heads, counts, cuts, cuts[1:], strict=False)
        if begin < end
    ]


def _codes(strands: Strands, heads: Array, counts: Array) -> Iterator[Array]:
    """Numbers that sort by group and then by key, with a last bit that is clear if it is shared."""
    group, loose = np.arange(len(heads)).repeat(counts), strands.own >= 0
    yield group[loose] << 32 | strands.own[loose] << 1 | (counts[group[loose]] > 1)
    for first, beyond, bands in zip(strands.first, strands.beyond, strands.bands, strict=True):
        bounds = [_bounds(each, beyond == 0, heads) for each in (Band(None, first, beyond), *bands)]
        for place, group in _candidates(strands, bounds):
            key = strands.keys[place]
            seen, shared = np.ones(len(key), bool), np.ones(len(key), bool)
            for value, some, every in bounds:
                at = place if value is None else value[key]
                shared &= (every[0][group] <= at) & (at < every[1][group])
                if bands:
                    seen &= (some[0][group] <= at) & (at < some[1][group])
            yield (group << 32 | key << 1 | ~shared)[seen]


def _bounds(band: Band, unused: Array, heads: Array) -> _Bounds:
    low = np.where(unused, band.low.max(), band.low)
    high = np.where(unused, band.high.min(), band.high)
    least, most = np.minimum.reduceat, np.maximum.reduceat
    some = least(low, heads), most(high, heads)
    return _Bounds(band.value, some, (most(low, heads), least(high, heads)))


def _candidates(strands: Strands, bounds: list[_Bounds]) -> Iterator[tuple[Array, Array]]:
    """Places in `strands.keys` with their groups: all within the one range that holds the fewest.

    Under a narrow band, a group's run of places can be most of the sequence.
    """
    begin, end = bounds[0].some
    starts, count, order = begin, np.maximum(end - begin, 0), None
    for value, some, _ in bounds[1:]:
        assert value is not None
        places = np.arange(begin.min(), end.max())
        keys = strands.keys[places]
        items, values = keys // strands.length, value[keys].astype(np.int64)
        by_value = np.lexsort((values, items))
        ordered = OrderedKeys(items[by_value], values[by_value])
        item = strands.keys.take(begin, mode="clip") // strands.length
        first, beyond = (ordered.count_before(item, bound.astype(np.int64)) for bound in some)
        found = np.maximum(beyond - first, 0) * (begin < end)
        if found.sum() < count.sum():
            starts, count, order = first, found, places[by_value]
    for groups in chunks(0, len(count), _KEYS_AT_ONCE * len(count) // max(1, int(count.sum()))):
        own = count[groups]
        which = np.arange(len(own)).repeat(own)
        at = np.arange(len(which)) + (starts[groups] - own.cumsum() + own)[which]
        yield (at if order is None else order[at]), which + groups.start
