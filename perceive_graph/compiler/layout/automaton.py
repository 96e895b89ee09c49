"""The layout as an automaton with counters.

Its states are the segments, and each unit has a counter of the rounds that it has begun. A span is
followed by the next one of its round. After a round comes another round of any unit of the block,
while the block's count allows, or the next block, once the count is met. A span's index is the
number of its round. `repeat`, `mix` and a lone segment are all this one kind of block, so a unit
that holds a block would need the same moves at each depth, and a counter more.

Spans may be empty, so data shows only some of these moves. `next_index` and `first_missing`
therefore speak of two spans with any others between them. They take arrays as well as numbers.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support.arrays import Array, count_earlier, offsets_within

UNLIMITED = 2**40  # stands for a count or a length that has no bound


class State(NamedTuple):
    """Where a document stands."""

    segment: int
    rounds: tuple[int, ...]  # how many each unit has begun


class Automaton:
    """Segments go by number. `end` and `start` are two more, for the edges of a document."""

    def __init__(self, instance: Instance) -> None:
        self.names = list(instance.segments)
        self.end, self.start = len(self.names), len(self.names) + 1
        self.units: list[range] = []  # the segments of each unit
        self.blocks: list[range] = []  # the units of each block
        rows: list[tuple[int, ...]] = []
        for block, count in zip(instance.layout, instance.counts, strict=True):
            self.blocks.append(range(len(self.units), len(self.units) + len(block.units)))
            for unit in block.units:
                self.units.append(range(len(rows), len(rows) + len(unit)))
                for segment in unit:
                    shortest, longest = instance.lengths[segment.name]
                    place = len(self.blocks) - 1, len(self.units) - 1, len(block.units) > 1
                    rows.append((*place, *map(_or_unlimited, (count, shortest, longest))))
        rows.append((len(self.blocks), len(self.units), False, 1, 0, UNLIMITED))
        rows.append((-1, len(self.units) + 1, False, 1, 0, UNLIMITED))
        table = np.array(rows, np.int64).T.copy()
        self.block, self.unit, mixed, self.count, self.shortest, self.longest = table
        self.is_mixed = mixed != 0  # whether rounds of other units may come between its own

        # For each segment, the first one that cannot be empty: in its unit, in the rest of its
        # unit, and in the blocks that must come later. Where there is none, these hold `end`.
        other = np.arange(len(rows))
        in_unit = (self.unit == self.unit[:, None]) & (self.shortest > 0)
        is_due = (self.shortest > 0) & (self.count > 0) & (self.count < UNLIMITED)
        self._needed_in_unit, self._needed_after, self._needed_in_later_blocks = (
            np.where(chosen, other, self.end).min(axis=1)
            for chosen in (
                in_unit,
                in_unit & (other > other[:, None]),
                is_due & (self.block > self.block[:, None]),
            )
        )
        self.needs_tokens = bool(is_due.any())  # whether an empty document is refused
        self.bounds_lengths = bool(self.shortest.any() or (self.longest < UNLIMITED).any())

    def continues_round(self, previous: Any, segment: Any) -> Any:
        """Whether a span of `segment` may still come in the round of one of `previous`."""
        return (self.unit[previous] == self.unit[segment]) & (previous < segment)

    def next_index(self, previous: Any, segment: Any, rounds: Any) -> Any:
        """The lowest index that `segment` can have next, once its unit has begun `rounds`."""
        return rounds - self.continues_round(previous, segment)

    def comes_too_late(self, previous: Any, segment: Any) -> Any:
        """Whether the block of `segment` is over once there has been a span of `previous`."""
        return self.block[segment] < self.block[previous]

    def first_missing(
        self, previous: Array, previous_index: Array, segment: Array, index: Array, rounds: Array
    ) -> Array:
        """A segment that must have tokens between the two spans, or `end` if none must."""
        count = self.count[previous]
        leaves_early = (self.block[previous] < self.block[segment]) & (previous_index + 1 < count)
        after, later = self._needed_after[previous], self._needed_in_later_blocks[previous]
        before = self._needed_in_unit[segment]
        in_same_round = index < rounds
        passed_over = [
            (after, ~in_same_round | (after < segment)),
            (self._needed_in_unit[previous], leaves_early & (count < UNLIMITED)),
            (later, self.block[later] < self.block[segment]),
            (before, (index > rounds) | (~in_same_round & (before < segment))),
        ]
        missing = [np.where(is_passed, needed, self.end) for needed, is_passed in passed_over]
        return np.asarray(np.minimum.reduce(missing))

    def index_of(self, state: State) -> int:
        return state.rounds[int(self.unit[state.segment])] - 1

    def enter(self, state: State, segment: int) -> State | None:
        """The state in the next span of a segment, or None if no such span can come."""
        unit = self.unit[segment]
        index = int(self.next_index(state.segment, segment, state.rounds[unit]))
        if self.comes_too_late(state.segment, segment) or index >= self.count[segment]:
            return None
        return State(segment, (*state.rounds[:unit], index + 1, *state.rounds[unit + 1 :]))

    def between(self, state: State, entered: State) -> Iterator[tuple[int, int]]:
        """The segment and index of each span that `enter` has passed over."""
        previous, segment = state.segment, entered.segment
        if self.continues_round(previous, segment):
            yield from ((each, self.index_of(state)) for each in range(previous + 1, segment))
            return
        rest_of_round = range(previous + 1, self.units[self.unit[previous]].stop)
        yield from ((each, self.index_of(state)) for each in rest_of_round)
        for unit, *_ in self.blocks[self.block[previous] : self.block[segment]]:
            count = self.count[self.units[unit].start]
            if count < UNLIMITED:
                for index in range(state.rounds[unit], count):
                    yield from ((each, index) for each in self.units[unit])
        start_of_round = range(self.units[self.unit[segment]].start, segment)
        yield from ((each, self.index_of(entered)) for each in start_of_round)

    def unroll(self, units: Sequence[int] | Array) -> tuple[Array, Array]:
        """The segment and index of every span of a document, given the unit of each round."""
        units = np.asarray(units, np.int64)
        firsts, sizes = np.array([(unit.start, len(unit)) for unit in self.units]).T
        segment = firsts[units].repeat(sizes[units]) + offsets_within(sizes[units])
        return segment, count_earlier(units, np.ones(len(units), bool)).repeat(sizes[units])

    def spans(self, units: Sequence[int]) -> list[tuple[str, int]]:
        """As `unroll`, by name."""
        segments, indices = self.unroll(units)
        return list(zip(map(self.names.__getitem__, segments), indices.tolist(), strict=True))


automaton_of = lru_cache(maxsize=256)(Automaton)


def _or_unlimited(bound: int | None) -> int:
    return UNLIMITED if bound is None else min(bound, UNLIMITED)
