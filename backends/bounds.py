"""A mask whose rows see few intervals of keys, as a table of each query's bounds.

Unlike the exports' intervals, these are neither sorted nor merged across lanes. That makes them
quick enough to build for every block mask.
"""

import numpy as np

from perceive_graph.backends.columns import OWN, Columns, find_borders
from perceive_graph.plugins import Array

MOST_INTERVALS = 7  # with the self edge, torch packs no more for FlashAttention 4


def query_bounds(columns: Columns) -> Array | None:
    """int32 [1 + 2 * intervals, items, queries], or None if the intervals are too many.

    The first line is `Visibility.own`. Then come starts and stops in turn: each lane takes as many
    intervals as its rows need, and the rest are empty.
    """
    lanes, queries = columns.lanes, columns.queries.shape[2]
    _, items, keys = columns.keys.shape
    if not (lanes and items and queries and keys) or any(lane.bands for lane in lanes):
        return None
    starts, stops, wants = columns.queries[1:].reshape(3, len(lanes), -1, queries)

    # Adjacent rows that want the same keys form a group. Find the runs of keys within its reach.
    borders = find_borders(wants).nonzero()[0]
    tops, heights = borders[:-1], borders[1:] - borders[:-1]
    edges, origin = _wanted_runs(columns, wants.take(tops, axis=2))
    first_run = edges[1::2].searchsorted(origin + np.minimum.reduceat(starts, tops, 2), "right")
    stop_run = edges[::2].searchsorted(origin + np.maximum.reduceat(stops, tops, 2))
    counts = (stop_run - first_run).max(axis=(1, 2), initial=0).tolist()
    if sum(counts) > MOST_INTERVALS:
        return None

    # Each line takes the nth edge from its lane's first run on.
    lane_of = [lane for lane, count in enumerate(counts) for _ in range(2 * count)]
    nth_edge = np.array([edge for count in counts for edge in range(2 * count)], np.int64)
    by_group = np.zeros((1 + 2 * _rounded_up(sum(counts), columns), items, len(tops)), np.int32)
    ends = edges.take(2 * first_run.take(lane_of, 0) + nth_edge[:, None, None], mode="clip")
    by_group[1 : 1 + len(lane_of)] = np.minimum(ends - origin.take(lane_of, 0), keys)

    # Each row then cuts them to its lane's interval, which empties the runs past its reach.
    bounds = by_group.repeat(heights, axis=2)
    bounds[0], rest = columns.queries[OWN], bounds[1:]
    for lane, count in enumerate(counts):
        lines, rest = rest[: 2 * count], rest[2 * count :]
        np.maximum(lines[::2], starts[lane], out=lines[::2])
        np.minimum(lines[1::2], stops[lane], out=lines[1::2])
    return bounds


def _wanted_runs(columns: Columns, wants: Array) -> tuple[Array, Array]:
    """The starts and stops, in turn, of the runs of keys that each entry of `wants` asks for.

    They lie in one sorted array, as if each distinct want had its own copy of the keys of every
    word and item. The second result is where each entry's keys begin: [lanes, items, groups].
    """
    words, items, keys = columns.keys.shape
    distinct = np.array(sorted(set(wants.ravel().tolist())), np.int32)  # quicker than np.unique
    borders = find_borders(columns.keys).nonzero()[0]
    origins = np.arange(len(distinct) * words * items).reshape(-1, words, items) * (keys + 1)
    is_wanted = np.zeros((*origins.shape, len(borders) + 1), bool)  # with False at both ends
    is_wanted[..., 1:-1] = np.bitwise_and.outer(distinct, columns.keys.take(borders[:-1], axis=2))
    edges = np.add.outer(origins, borders)[is_wanted[..., 1:] != is_wanted[..., :-1]]
    word = np.array([lane.bits for lane in columns.lanes])[:, None, None]
    return edges, origins[distinct.searchsorted(wants), word, np.arange(items)[:, None]]


def _rounded_up(intervals: int, columns: Columns) -> int:
    """torch compiles a kernel for each number of intervals, so that must not follow the data.

    With one set of keys, as in a causal mask or a window, a lane is seldom more than one interval.
    """
    if intervals <= len(columns.lanes) <= MOST_INTERVALS and columns.keys.max() <= 1:
        return len(columns.lanes)
    return MOST_INTERVALS
