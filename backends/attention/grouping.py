"""Partitions the rows into groups that see much the same keys."""

from collections.abc import Iterator

import numpy as np

from perceive_graph.backends.attention.costs import Costs
from perceive_graph.backends.attention.group_keys import Group, with_keys
from perceive_graph.backends.attention.strands import NOWHERE, Strands
from perceive_graph.plugins import Array

_TYPICAL_CALLS = 4


def groups_of(strands: Strands, queries: int, costs: Costs) -> list[Group]:
    heads = _causal_runs(strands, queries)
    counts = np.diff(heads, append=len(strands.rows))
    long = counts >= costs.causal_rows
    causal = long.repeat(counts)
    groups: list[Group] = []
    if long.any():
        part, counts = strands.take(causal.nonzero()[0]), counts[long]
        groups += with_keys(part, counts.cumsum() - counts, causal=True)
    if not causal.all():
        rest = strands.take((~causal).nonzero()[0])
        tried = [(*_merge(each, queries, costs), each) for each in _orders(rest, queries)]
        _, heads, best = min(tried, key=lambda each: each[0])
        groups += with_keys(best, heads, causal=False)
    return groups


def _causal_runs(strands: Strands, queries: int) -> Array:
    """The heads of the runs in which each row sees what the one before does, and one later key."""
    rows, keys, first, beyond, own, bands, _ = strands
    _, newest = strands.extent()
    count = np.maximum(beyond - first, 0)
    step = count[:, 1:] - count[:, :-1]
    anchored = (first[:, 1:] == first[:, :-1]) | (count[:, :-1] == 0)
    grown = (step == 1) & (keys.take(beyond[:, 1:] - 1, mode="clip") == newest[1:])
    plain = (own < 0) & ~count[[bool(each) for each in bands]].any(axis=0)
    extends = (anchored & ((step == 0) | grown)).all(axis=0) & (newest[1:] > newest[:-1])
    extends &= plain[1:] & plain[:-1] & (np.diff(rows // queries) == 0)
    return np.append(True, ~extends)[: len(rows)].nonzero()[0]


def _orders(strands: Strands, queries: int) -> Iterator[Strands]:
    """The rows as they stand; sorted by the strands that they use; and by their bands too."""
    yield strands
    item, used = strands.rows // queries, strands.beyond > 0
    stripes = []
    for in_use, bands in zip(used, strands.bands, strict=True):
        for _, low, high in bands if in_use.any() else ():
            stripes.append(_stripe(low, high, in_use) * in_use)
    for by in [[*used], [*stripes, *used]][: 1 + bool(stripes)]:
        order = np.lexsort([*by, item])
        if (order[1:] < order[:-1]).any():
            yield strands.take(order)


def _stripe(low: Array, high: Array, in_use: Array) -> Array:
    """Rows with like numbers here see much the same keys under a band."""
    lows, highs = low[in_use], high[in_use]
    if (lows == lows[0]).all():  # then each row's keys hold those of the rows before it
        return high
    if (highs == highs[0]).all():
        return low
    return low // max(1, int(np.median(highs.astype(np.int64) - lows)))


def _merge(strands: Strands, queries: int, costs: Costs) -> tuple[float, Array]:
    """Merge neighbours, the most alike first, while that saves work. Gives the cost and heads.

    A group is a column of `hull`. It holds lower ends, then negated upper ends, so that the hull
    of two groups is their minimum.
    """
    lowest, highest = strands.extent()
    lows, highs, banded = [*strands.first, lowest], [*strands.beyond, highest + 1], []
    for number, bands in enumerate(strands.bands):
        unused = strands.beyond[number] == 0
        for value, low, high in bands:
            ordered = np.sort(value)
            banded.append((number, len(lows), len(value)))
            lows.append(np.where(unused, NOWHERE, ordered.searchsorted(low)))
            highs.append(np.where(unused, 0, ordered.searchsorted(high)))
    ends, count = len(lows), len(strands.first)
    hull = np.array([*lows, *highs], np.int32)
    hull[ends:] *= -1

    def keys_in(hull: Array, loose: Array) -> Array:
        widths = np.maximum(-hull[ends:] - hull[:ends], 0).astype(np.float32)
        for number, band, total in banded:
            widths[number] *= widths[band] / total
        keys: Array = np.minimum(widths[:count].sum(axis=0) + loose, widths[count])
        return keys.astype(np.float64)

    item, alone = strands.rows // queries, strands.own >= 0
    # Rows that see the very same keys need no mask, so any number of them may stay together.
    differs = (hull[:, 1:] != hull[:, :-1]).any(axis=0) | alone[1:] | alone[:-1] | bool(banded)
    heads = np.append(True, differs).nonzero()[0]
    rows = np.diff(heads, append=len(item))
    hull, item, loose = hull[:, heads], item[heads], alone[heads].astype(np.int32)
    keys = keys_in(hull, loose)
    while True:
        joined, all_rows = np.minimum(hull[:, 1:], hull[:, :-1]), rows[1:] + rows[:-1]
        all_keys = keys_in(joined, loose[1:] + loose[:-1])
        waste = all_rows * all_keys - rows[1:] * keys[1:] - rows[:-1] * keys[:-1]
        # Many groups share their calls, but each of a few has one to itself.
        saved = costs.per_call * min(1, max(1 / 32, _TYPICAL_CALLS / len(rows)))
        saved += costs.of_group(0, keys[1:] + keys[:-1] - all_keys, gathered=0.5)
        pays = (waste <= saved) & (item[1:] == item[:-1]) & (all_rows <= costs.masked_rows)
        if not pays.any():
            return float(costs.of_group(rows, keys, gathered=0.5).sum()), heads
        # Coarse ranks, with ties going to even places, let about half of the groups merge a round.
        rank = np.full(len(pays) + 2, NOWHERE)
        rank[1:-1] = np.where(pays, 2 * np.frexp(np.maximum(waste, 0.5))[1], NOWHERE)
        rank[::2] += 1
        left = (pays & (rank[1:-1] < rank[:-2]) & (rank[1:-1] < rank[2:])).nonzero()[0]
        hull[:, left], rows[left], keys[left] = joined[:, left], all_rows[left], all_keys[left]
        loose[left] += loose[left + 1]
        kept = np.delete(np.arange(len(rows)), left + 1)
        hull, item, heads = hull.take(kept, axis=1), item[kept], heads[kept]
        rows, keys, loose = rows[kept], keys[kept], loose[kept]
