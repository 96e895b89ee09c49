"""Puts a mask's rows into tiles.

A tile computes every key that any of its rows sees, so rows that see alike belong together.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.backends.cpu import threads
from perceive_graph.backends.cpu.kernel.call import BLOCK, TILE, Job, KernelCall, Mask
from perceive_graph.backends.cpu.tasks import tile_tasks
from perceive_graph.plugins import Array, Visibility

_NEVER = np.iinfo(np.int32).max  # as a low bound; its negative, as a high one
_FOLDS = np.minimum, np.maximum, np.bitwise_or, np.bitwise_and  # as in a summary
_SORTING_MUST_SAVE = 0.05  # rows in their own order are read faster


class TilePlan(NamedTuple):
    """The arrays of a `Mask`, and each tile's cost."""

    of_queries: Array
    summaries: Array
    of_keys: Array
    ranges: Array
    shape: tuple[int, int, int]  # items, rows, keys
    group: int
    costs: Array  # [items, tiles]

    def mask(self) -> Mask:
        """It points into this plan, which must outlive it."""
        _, rows, keys = self.shape
        _, tiles, query_fields, _ = self.of_queries.shape
        _, key_fields, blocks, _ = self.of_keys.shape
        return Mask(
            of_queries=self.of_queries.ctypes.data,
            summaries=self.summaries.ctypes.data,
            of_keys=self.of_keys.ctypes.data,
            ranges=self.ranges.ctypes.data,
            lanes=len(self.ranges),
            query_fields=query_fields,
            key_fields=key_fields,
            tiles=tiles,
            queries=rows * self.group,
            group=self.group,
            blocks=blocks,
            keys=keys,
        )


def make_plan(visibility: Visibility, group: int) -> TilePlan:
    """For `group` query heads to each key head. Each item takes its cheapest order of rows."""
    rows = visibility.shape[1]
    fields, blank = _query_fields(visibility)
    of_keys = _key_fields(visibility)
    ranges = np.array([1 + len(lane.bands) for lane in visibility.lanes], np.int32)

    def in_order(order: Array) -> TilePlan:
        of_queries = _tiled(fields, blank, order, group)
        costs = np.zeros(of_queries.shape[:2], np.int64)
        summaries = np.stack([fold.reduce(of_queries, axis=3) for fold in _FOLDS], axis=3)
        plan = TilePlan(of_queries, summaries, of_keys, ranges, visibility.shape, group, costs)
        mask = plan.mask()
        threads.run(KernelCall(Job.COUNT, mask, costs.ctypes.data), tile_tasks(mask, len(costs), 1))
        return plan

    tried = [np.argsort(~visibility.valid, kind="stable")]
    best = in_order(tried[0])
    if rows * group <= TILE:
        return best
    for order in _other_orders(visibility):
        if any(np.array_equal(order, earlier) for earlier in tried):
            continue
        tried.append(order)
        other = in_order(order)
        cheaper = other.costs.sum(1) < best.costs.sum(1) * (1 - _SORTING_MUST_SAVE)
        best.of_queries[cheaper] = other.of_queries[cheaper]
        best.summaries[cheaper] = other.summaries[cheaper]
        best.costs[cheaper] = other.costs[cheaper]
    return best


def _query_fields(visibility: Visibility) -> tuple[Array, Array]:
    """The fields [items, fields, rows], and their values for a query that sees nothing.

    Those values also stand where a row takes no part in a lane, so it widens no tile's bounds.
    """
    items, rows, _ = visibility.shape
    valid = visibility.valid
    # Each is a column, where it counts, and what stands elsewhere. `_tiled` fills in the heads.
    columns: list[tuple[Any, Any, int]] = [(np.arange(rows), True, 0), (0, True, 0)]
    columns.append((visibility.own, valid, -1))
    for lane in visibility.lanes:
        active = valid & (lane.wants != 0) & (lane.start < lane.stop)
        columns.append((lane.wants, active, 0))
        for _, low, high in (None, lane.start, lane.stop), *lane.bands:
            columns += [(low, active, _NEVER), (high, active, -_NEVER - 1)]
    blank = np.array([otherwise for _, _, otherwise in columns], np.int32)
    fields = np.empty((items, len(columns), rows), np.int32)
    for number, (column, where, otherwise) in enumerate(columns):
        fields[:, number] = np.where(where, column, otherwise)
    return fields, blank


def _key_fields(visibility: Visibility) -> Array:
    items, _, keys = visibility.shape
    columns = []
    for lane in visibility.lanes:
        columns += [lane.bits, np.arange(keys), *(band.value for band in lane.bands)]
    blocks = -(-keys // BLOCK)
    fields = np.zeros((items, len(columns), blocks * BLOCK), np.int32)
    for number, column in enumerate(columns):
        fields[:, number, :keys] = column
    return fields.reshape(items, len(columns), blocks, BLOCK)


def _tiled(fields: Array, blank: Array, order: Array, group: int) -> Array:
    items, count, rows = fields.shape
    queries = rows * group
    tiled = np.empty((items, count, -(-queries // TILE) * TILE), np.int32)
    for item in range(items):
        tiled[item, :, :queries] = fields[item].take(order[item].repeat(group), axis=1)
    tiled[:, 1, :queries] = np.arange(queries) % group
    tiled[:, :, queries:] = blank[:, None]
    return np.ascontiguousarray(tiled.reshape(items, count, -1, TILE).swapaxes(1, 2))


def _other_orders(visibility: Visibility) -> Iterator[Array]:
    """Rows sorted by the sets of keys that they want, and by each band's lower bound."""
    valid = visibility.valid

    def sorted_by(*columns: Array) -> Array:
        order: Array = np.lexsort(np.broadcast_arrays(*columns, ~valid))  # the last counts most
        return order

    wants = [np.where(lane.start < lane.stop, lane.wants, 0) for lane in visibility.lanes]
    yield sorted_by(*wants)
    for lane, wanted in zip(visibility.lanes, wants, strict=True):
        if lane.bands:
            lows = [np.where(wanted, band.low, _NEVER) for band in lane.bands]
            yield sorted_by(*lows)
            yield sorted_by(*lows[::-1], wanted)
