"""Finds the spans of valid tokens in labels, and numbers them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import Array

UNLIMITED = 2**40


class Layout:
    """An instance's layout as arrays by segment."""

    def __init__(self, instance: Instance) -> None:
        self.names = list(instance.segments)
        rows = []
        needed = 0
        for number, (block, count) in enumerate(zip(instance.layout, instance.counts, strict=True)):
            lengths = [instance.lengths[segment.name] for segment in block.segments]
            is_mix = block.kind == "mix"
            required = [shortest > 0 and not is_mix for shortest, _ in lengths]
            for slot, (shortest, longest) in enumerate(lengths):
                place = number, slot, is_mix, UNLIMITED if count is None else count
                size = shortest, UNLIMITED if longest is None else longest
                needs = required[slot], sum(required), needed + sum(required[:slot])
                rows.append((*place, *size, *needs, len(lengths) == 1 and count != 1))
            needed += sum(required) * (count or 0)
        table = np.array(rows, np.int64).T.copy()
        self.block, self.slot, _, self.count, self.shortest, self.longest = table[:6]
        # A required span cannot be empty, so it cannot be left out.
        self.required, self.required_per_round, self.required_before = table[6:9]
        self.required_in_all = needed
        self.mixed, self.alone = table[2] != 0, table[9] != 0
        fixed = (self.shortest == self.longest) & (self.shortest > 0) & (self.count != 1)
        self.split_at = np.where(fixed, self.shortest, UNLIMITED)


layout_of = lru_cache(maxsize=256)(Layout)


class Runs(NamedTuple):
    """Stretches of valid tokens, which padding may interrupt. Each array is [runs]."""

    first: Array  # counted in valid tokens, through all items
    length: Array
    segment: Array
    opens: Array  # whether it is the first of its document


def changes(*labels: Array | None, heads: Array) -> Array:
    """Where any of the flat labels differs from the one before it, or `heads` is set."""
    changed = heads.copy()
    for label in labels:
        if label is not None:
            changed[1:] |= label[1:] != label[:-1]
    return changed


def find_runs(segment: Array, opens: Array, breaks: Array) -> Runs:
    (first,) = breaks.nonzero()
    return Runs(first, gaps(first, len(segment)), segment[first], opens[first])


def gaps(starts: Array, end: int) -> Array:
    """The distance from each start to the next."""
    widths = np.empty_like(starts)
    np.subtract(starts[1:], starts[:-1], out=widths[:-1])
    widths[-1:] = end - starts[-1:]
    return widths


def split_runs(layout: Layout, runs: Runs) -> Runs:
    """Cut the runs of segments that repeat with a fixed length into spans of that length."""
    size = layout.split_at[runs.segment]
    if not (runs.length > size).any():
        return runs
    pieces = -(-runs.length // size)
    heads = pieces.cumsum() - pieces
    size = size.repeat(pieces)
    first = runs.first.repeat(pieces) + (np.arange(len(size)) - heads.repeat(pieces)) * size
    opens = np.zeros(len(first), bool)
    opens[heads] = runs.opens
    end = runs.first[-1] + runs.length[-1]
    return Runs(first, gaps(first, end), runs.segment.repeat(pieces), opens)


def infer_index(layout: Layout, segment: Array, opens: Array, real: Array | None = None) -> Array:
    """The lowest indices that these spans can have. Only `real` ones move later ones on."""
    if real is not None:
        # Each of the others gets the index that it would have right after the last real span.
        known = np.zeros(len(segment), np.int64)
        document = opens.cumsum()
        first_real = changes(document[real], heads=np.arange(real.sum()) == 0)
        known[real] = infer_index(layout, segment[real], first_real)
        last = np.maximum.accumulate(np.where(real | opens, np.arange(len(segment)), 0))
        follows = real[last] & (layout.block[segment[last]] == layout.block[segment])
        index = np.where(real, known, (known[last] + (segment <= segment[last])) * follows)
        index *= layout.count[segment] != 1
    else:
        entered = changes(layout.block[segment], heads=opens)
        wraps = np.zeros(len(segment), bool)
        np.less_equal(segment[1:], segment[:-1], out=wraps[1:])
        index = count_since(wraps, entered)
    for number in layout.mixed.nonzero()[0]:
        own = segment == number
        counted = np.zeros(len(segment), bool)
        counted[1:] = own[:-1] if real is None else (own & real)[:-1]
        index = np.where(own, count_since(counted, opens), index)
    return index


def count_since(flags: Array, heads: Array) -> Array:
    """How many flags are set after the latest head, up to and including each place."""
    total = flags.cumsum()
    counted: Array = total - np.maximum.accumulate(total * heads)
    return counted
