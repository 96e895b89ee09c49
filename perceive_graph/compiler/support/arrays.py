"""Small steps on NumPy arrays that several stages share."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def chunks(begin: int, end: int, step: int) -> Iterator[slice]:
    """Slices from `begin` to `end`, each of `step` numbers but the last, and of at least one.

    >>> from perceive_graph.plugins import chunks
    >>> [(chunk.start, chunk.stop) for chunk in chunks(0, 5, 2)]
    [(0, 2), (2, 4), (4, 5)]
    """
    step = max(1, step)
    return (slice(at, min(at + step, end)) for at in range(begin, end, step))


def first_true(flags: Array) -> tuple[int, ...] | None:
    """The index of the first True on each axis, or None if there is none."""
    if not flags.any():
        return None
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def changes(*labels: Array | None, heads: Array | None = None) -> Array:
    """Where any of the flat labels differs from the one before it, or `heads` is set.

    By default only the first place is a head.
    """
    given = [label for label in labels if label is not None]
    changed = np.arange(len(given[0])) == 0 if heads is None else heads.copy()
    for label in given:
        changed[1:] |= label[1:] != label[:-1]
    return changed


def widths_from(starts: Array, end: int) -> Array:
    """The distance from each start to the next, and from the last to `end`."""
    return np.concatenate((starts[1:], [end]))[: len(starts)] - starts


def ranges(first: Array | int, counts: Array) -> Array:
    """For each of `counts`, so many numbers from its `first` on, all in one array.

    >>> import numpy as np
    >>> from perceive_graph.plugins import ranges
    >>> ranges(np.array([10, 20]), np.array([3, 2])).tolist()
    [10, 11, 12, 20, 21]
    """
    numbers: Array = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
    return numbers


def count_earlier(group: Array, counted: Array) -> Array:
    """For each place, how many earlier places of its group are counted."""
    order = group.argsort(kind="stable")
    group, counted = group[order], counted[order]
    before = counted.cumsum() - counted
    is_head = changes(group)
    earlier: Array = np.empty_like(before)
    earlier[order] = before - np.maximum.accumulate(before * is_head)
    return earlier


def numbered(chosen: Array) -> Array:
    """Bool [B, L] as [B, n]: the columns that are set, then -1 where an item has fewer."""
    counts = chosen.sum(axis=1, keepdims=True)
    columns = np.full((len(chosen), counts.max(initial=0)), -1)
    columns[np.arange(columns.shape[1]) < counts] = chosen.nonzero()[1]
    return columns
