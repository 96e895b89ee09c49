"""Divides a pass into tasks for the threads, as a table whose rows are `Task`s."""

from typing import Any

import numpy as np

from perceive_graph.backends.cpu.kernel.call import Mask, Task
from perceive_graph.plugins import Array

_SPLIT_COST = 1.4  # a head that is split takes seven products, not five
_RANGES_PER_THREAD = 4  # ranges of keys differ in cost, so each thread takes several


def tile_tasks(mask: Mask, items: int, key_heads: int) -> Array:
    """One for each tile. A head's tiles stay together, for the caches, the last ones first."""
    item, head, tile = np.indices((items, key_heads, mask.tiles)).reshape(3, -1)
    tile = mask.tiles - 1 - tile
    return _table(item, head, tile, tile + 1, 0, mask.blocks, 0, 0)


def backward_tasks(mask: Mask, item_costs: Array, key_heads: int, thread_count: int) -> Array:
    """One for each key head, the costliest first, but for those that would leave threads idle.

    Such a head is split into tasks for the gradient of q, by tile, and for those of k and v, by
    range of keys. Each sum keeps its order, so the results do not depend on the split.
    """
    tiles, blocks = mask.tiles, mask.blocks
    item = np.argsort(-item_costs, kind="stable").repeat(key_heads)
    head = np.tile(np.arange(key_heads), len(item_costs))
    whole = _heads_left_whole(item_costs[item].tolist(), thread_count)
    tables = [_table(item[:whole], head[:whole], 0, tiles, 0, blocks, 1, 1)]
    item, head = item[whole:, None], head[whole:, None]
    if len(item):
        ranges = min(blocks, -(-_RANGES_PER_THREAD * thread_count // len(item)))
        edges = np.arange(ranges + 1) * blocks // ranges
        tile = np.arange(tiles)[::-1]
        tables.append(_table(item, head, 0, tiles, edges[:-1], edges[1:], 0, 1))
        tables.append(_table(item, head, tile, tile + 1, 0, blocks, 1, 0))
    return np.concatenate(tables)


def _heads_left_whole(costs: list[int], thread_count: int) -> int:
    """The number with which the last thread should finish soonest. Costs are descending."""
    loads, rest = [0] * thread_count, sum(costs)
    times = [rest * _SPLIT_COST / thread_count]
    for cost in costs:
        loads[loads.index(min(loads))] += cost
        rest -= cost
        times.append(max(*loads, (sum(loads) + rest * _SPLIT_COST) / thread_count))
    return times.index(min(times))


def _table(*columns: Any) -> Array:
    table = np.empty((*np.broadcast(*columns).shape, len(Task._fields)), np.int64)
    for number, column in enumerate(columns):
        table[..., number] = column
    return table.reshape(-1, len(Task._fields))
