"""The layout as an automaton with counters.

Its states are the segments, and each unit has a counter of the rounds that it has begun within the
round around it. A span's index at a depth is the number of its round there. A move from one span
to the next keeps the rounds of some outer depths, begins the next round at the depth after those,
and the first at each further one. `repeat`, `mix` and a lone segment are all one kind of block.
Where a segment is less deep than the layout, it stands alone in a block of one round.

Spans may be empty, so data shows only some of these moves. `may_keep` and `first_missing` therefore
speak of two spans with any others between them, and take arrays.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from perceive_graph.compiler.ir.definition import Block, Segment
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support.arrays import Array

UNLIMITED = 2**40  # stands for a count or a length that has no bound

Indices: TypeAlias = tuple[int, ...]
"""A span's index at each depth, outermost first."""
Rounds: TypeAlias = Callable[[Block, Indices], Iterable[int]]
"""From a block of open count and the rounds around it, to the unit of each of its own rounds."""
_Items: TypeAlias = Sequence[Segment | Block]


class State(NamedTuple):
    """Where a document stands."""

    segment: int
    rounds: tuple[tuple[int, ...], ...]  # by depth and unit: how many rounds it has begun


class Steps(NamedTuple):
    """Pairs of spans, of which the second follows the first. The last axis runs over the pairs."""

    previous: Array
    previous_indices: Array
    segment: Array
    indices: Array
    kept: Array  # at how many outer depths both are in one round
    begun: Array  # [depth, pairs]: the rounds that the second's unit had begun before it


class _Place(NamedTuple):
    """An item of the layout or of a unit."""

    items: _Items
    at: int


class Automaton:
    """Segments go by number, and a unit or block by that of its first segment.

    `end` and `start` are two more segments, for the edges of a document. The tables `unit`,
    `block`, `count` and `is_mixed` are [depth, segment].
    """

    def __init__(self, instance: Instance) -> None:
        self.names = list(instance.segments)
        self.end, self.start = len(self.names), -1
        self._layout, self._ids = instance.layout, instance.definition.segment_ids
        self._paths = list(_paths(instance.layout))
        self._paths += [(_Place(self._layout, at),) for at in (len(self._layout), -1)]
        self.depth = instance.definition.nesting
        numbers = np.array([*range(self.end + 1), self.start])
        rows = [[self._row(each, depth) for each in numbers] for depth in range(self.depth)]
        self.block, self.unit, self.count, units = np.array(rows).transpose(2, 0, 1).copy()
        self.is_mixed = units > 1  # whether rounds of other units may come between its own
        self.most_spans = np.array([_or_unlimited(math.prod(c)) for c in self.count.T.tolist()])
        lengths = [*instance.lengths.values(), (0, None), (0, None)]
        self.shortest, self.longest = np.array([[*map(_or_unlimited, n)] for n in lengths]).T.copy()
        self.bounds_lengths = bool(self.shortest.any() or (self.longest < UNLIMITED).any())
        self._no_rounds = (0,) * len(numbers)
        self.initial = State(self.start, (self._no_rounds,) * self.depth)
        self.final = self.initial._replace(segment=self.end)

        # The axes of these are the depth, a segment, and another.
        is_later = numbers[:, None] < numbers
        in_unit = self.unit[:, :, None] == self.unit[:, None]
        block_is_open = self.block[:, :, None] <= self.block[:, None]
        fits_in_round = in_unit & np.concatenate((block_is_open[1:], [is_later]))
        # From one segment to another: the most rounds that a move can keep, or -1 if there is none.
        self.may_keep = np.where(block_is_open[0], fits_in_round.sum(axis=0), -1)

        # [depth + 1, segment]: whether its block at that depth, or at the last the segment itself,
        # is all that some repeated block around it holds. Then labels hide that one's rounds.
        sizes = (self.block[:, :, None] == self.block[:, None]).sum(axis=-1)
        self.fills_a_round = np.array(
            [
                ((sizes[:depth] == size) & (self.count[:depth] > 1)).any(axis=0)
                for depth, size in enumerate([*sizes, 1])
            ]
        )

        # A segment is due in a round if it cannot be empty, and each block between has rounds.
        has_rounds = (self.count > 0) & (self.count < UNLIMITED)
        due_in_document, *due_in_round = (
            (self.shortest > 0) & has_rounds[depth:].all(axis=0) for depth in range(self.depth + 1)
        )
        due_in_unit = in_unit & np.array(due_in_round)[:, None]
        # For each segment the first such one, or `end` where there is none.
        self._due_in_unit, self._due_in_rest_of_unit, self._due_in_rest_of_document = (
            np.where(chosen, numbers, self.end).min(axis=-1)
            for chosen in (due_in_unit, due_in_unit & is_later, due_in_document & is_later)
        )
        self.needs_tokens = bool(due_in_document.any())  # whether an empty document is refused

    def blocks_around(self, segment: int) -> list[Block]:
        """Outermost first, with the block of a lone segment."""
        items = (items[at] for items, at in self._paths[segment] if 0 <= at < len(items))
        return [item for item in items if isinstance(item, Block)]

    def comes_too_late(self, previous: Any, segment: Any) -> Any:
        """Whether `segment` is over for the document once there has been a span of `previous`."""
        return self.may_keep[previous, segment] < 0

    def leaves_early(self, steps: Steps) -> Array:
        """[depth, pairs]: whether the step leaves a block that has more rounds to come."""
        previous, depths = steps.previous, np.arange(self.depth)[:, None]
        changes_block = self.block.take(previous, 1) != self.block.take(steps.segment, 1)
        count = self.count.take(previous, 1)
        has_more_rounds = (steps.previous_indices + 1 < count) & (count < UNLIMITED)
        return np.asarray(has_more_rounds & (changes_block | (steps.kept < depths)))

    def first_missing(self, steps: Steps) -> Array:
        """For each step a segment that must have tokens between its spans, or `end`."""
        previous, segment = steps.previous, steps.segment
        changes_round = steps.kept <= np.arange(self.depth)[:, None]
        later = self._due_in_rest_of_document[None, previous]
        after = self._due_in_rest_of_unit.take(previous, 1)
        before = self._due_in_unit.take(segment, 1)
        passed_over = [
            (later, later < segment),
            (after, changes_round | (after < segment)),
            (self._due_in_unit.take(previous, 1), self.leaves_early(steps)),
            (before, changes_round & ((before < segment) | (steps.indices > steps.begun))),
        ]
        missing = [np.where(is_passed, due, self.end) for due, is_passed in passed_over]
        return np.asarray(np.concatenate(missing).min(axis=0))

    def indices_of(self, state: State) -> Indices:
        units = self.unit[:, state.segment].tolist()
        return tuple(begun[unit] - 1 for begun, unit in zip(state.rounds, units, strict=True))

    def state_after(self, segments: Array, indices: Array) -> State:
        """The state at the last of one document's spans, or tokens. `indices` is [depth, n]."""
        if not len(segments):
            return self.initial
        rounds = np.zeros(self.unit.shape, np.int64)
        in_last_round = np.ones(len(segments), bool)
        for begun, unit, index in zip(rounds, self.unit.take(segments, 1), indices, strict=True):
            np.maximum.at(begun, unit[in_last_round], index[in_last_round] + 1)
            in_last_round &= (unit == unit[-1]) & (index == index[-1])
        return State(int(segments[-1]), tuple(map(tuple, rounds.tolist())))

    def moves(self, state: State, segment: int) -> Iterator[State]:
        """The state after each way into a next span of a segment, from the nearest on."""
        units, counts = self.unit[:, segment].tolist(), self.count[:, segment].tolist()
        for kept in range(self.may_keep[state.segment, segment], -1, -1):
            rounds = list(state.rounds[: kept + 1]) + [self._no_rounds] * (self.depth - kept - 1)
            for depth in range(kept, self.depth):
                begun, unit = rounds[depth], units[depth]
                if begun[unit] >= counts[depth]:
                    break
                rounds[depth] = (*begun[:unit], begun[unit] + 1, *begun[unit + 1 :])
            else:
                yield State(segment, tuple(rounds))

    def enter(self, state: State, segment: int) -> State | None:
        """The state in the next span of a segment, or None if no such span can come."""
        return next(self.moves(state, segment), None)

    def rounds_kept(self, state: State, entered: State) -> int:
        """At how many outer depths a move stays in its round."""
        in_same_unit = self.unit[:, state.segment] == self.unit[:, entered.segment]
        has_same_index = np.equal(self.indices_of(state), self.indices_of(entered))
        return int(np.logical_and.accumulate(in_same_unit & has_same_index).sum())

    def between(self, state: State, entered: State) -> Iterator[tuple[int, Indices]]:
        """The segment and indices of each span that a move has passed over."""
        return ((span[-1], span[:-1]) for span in self._passed_over(state, entered))

    def _passed_over(self, state: State, entered: State) -> Iterator[tuple[int, ...]]:
        old, new = self._paths[state.segment], self._paths[entered.segment]
        old_indices, new_indices = self.indices_of(state), self.indices_of(entered)
        kept = self.rounds_kept(state, entered)
        left = list(enumerate(self.blocks_around(state.segment)))[kept:]
        for depth, block in reversed(left):
            unit, at = old[depth + 1]
            yield from self._walk(unit[at + 1 :], old_indices[: depth + 1])
            if depth > kept or old[depth].at != new[depth].at:
                for index in range(old_indices[depth] + 1, _fixed_count(block) or 0):
                    yield from self._walk(unit, (*old_indices[:depth], index))
        yield from self._walk(old[kept].items[old[kept].at + 1 : new[kept].at], old_indices[:kept])
        for depth, (unit, at) in enumerate(new[kept + 1 :], kept):
            yield from self._walk(unit[:at], new_indices[: depth + 1])

    def spans(self, rounds: Rounds) -> list[tuple[str, Indices]]:
        """Every span of a document. `rounds` is asked in the document's order."""
        return [(self.names[span[-1]], span[:-1]) for span in self._walk(self._layout, (), rounds)]

    def unroll(self, rounds: Rounds) -> tuple[Array, Array]:
        """As `spans`, in arrays: the segments' numbers, and the indices as [depth, spans]."""
        numbers = np.fromiter(chain.from_iterable(self._walk(self._layout, (), rounds)), np.int64)
        table = numbers.reshape(-1, self.depth + 1).T.copy()
        return table[-1], table[:-1]

    def _walk(
        self, items: _Items, outer: Indices, rounds: Rounds = lambda block, outer: ()
    ) -> Iterator[tuple[int, ...]]:
        """The spans of some items in the round `outer`, each as indices and then a segment."""
        deeper = (0,) * (self.depth - len(outer))
        for item in items:
            if isinstance(item, Segment):
                yield *outer, *deeper, self._ids[item.name]
                continue
            count = _fixed_count(item)
            units = list(rounds(item, outer)) if count is None else [0] * count
            if len(item.units) == len(item.blocks) == 1:  # all its rounds are alike
                segments = [self._ids[each.name] for each in item.segments]
                yield from product(*zip(outer), range(len(units)), *zip(deeper[1:]), segments)
                continue
            begun = [0] * len(item.units)
            for unit in units:
                yield from self._walk(item.units[unit], (*outer, begun[unit]), rounds)
                begun[unit] += 1

    def _row(self, segment: int, depth: int) -> tuple[int, int, int, int]:
        """A segment's block and unit at a depth, and the block's count and number of units."""
        blocks = self.blocks_around(segment)
        if depth >= len(blocks):
            return segment, segment, 1, 1
        block, first = blocks[depth], self._paths[segment][depth + 1].items[0]
        first_of_unit = first if isinstance(first, Segment) else first.segments[0]
        numbers = self._ids[block.segments[0].name], self._ids[first_of_unit.name]
        return *numbers, _or_unlimited(_fixed_count(block)), len(block.units)


automaton_of = lru_cache(maxsize=256)(Automaton)


def _paths(items: _Items, outer: tuple[_Place, ...] = ()) -> Iterator[tuple[_Place, ...]]:
    """For each segment, the places of the blocks around it, and then its own."""
    for at, item in enumerate(items):
        path = *outer, _Place(items, at)
        if isinstance(item, Segment):
            yield path
        else:
            for unit in item.units:
                yield from _paths(unit, path)


def _fixed_count(block: Block) -> int | None:
    assert block.count is None or isinstance(block.count, int)
    return block.count


def _or_unlimited(bound: int | None) -> int:
    return UNLIMITED if bound is None else min(bound, UNLIMITED)
