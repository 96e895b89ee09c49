"""Finds the spans of valid tokens in labels, and numbers them."""

from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.layout.automaton import UNLIMITED, Automaton, Steps
from perceive_graph.compiler.support.arrays import (
    Array,
    changes,
    count_earlier,
    ranges,
    widths_from,
)


class Runs(NamedTuple):
    """Stretches of valid tokens, which padding may interrupt. Each array is [runs]."""

    first: Array  # counted in valid tokens, through all items
    length: Array
    segment: Array
    opens: Array  # whether it is the first of its document


def find_runs(segment: Array, opens: Array, breaks: Array) -> Runs:
    (first,) = breaks.nonzero()
    return Runs(first, widths_from(first, len(segment)), segment[first], opens[first])


def split_runs(automaton: Automaton, runs: Runs) -> Runs:
    """Cut the runs of segments that repeat with a fixed length into spans of that length."""
    is_fixed = (automaton.shortest == automaton.longest) & (automaton.shortest > 0)
    size = np.where(is_fixed & (automaton.most_spans != 1), automaton.shortest, UNLIMITED)[
        runs.segment
    ]
    if not (runs.length > size).any():
        return runs
    pieces = -(-runs.length // size)
    piece = ranges(0, pieces)
    first = runs.first.repeat(pieces) + piece * size.repeat(pieces)
    length = widths_from(first, runs.first[-1] + runs.length[-1])
    opens = runs.opens.repeat(pieces) & (piece == 0)
    return Runs(first, length, runs.segment.repeat(pieces), opens)


def lowest_indices(automaton: Automaton, segment: Array, opens: Array) -> Array:
    """[depth, spans]: the indices that the nearest move into each span gives.

    `opens` marks each document. A round begins only where the depth inside it cannot go on, so
    the depths are numbered from the innermost outwards.
    """
    previous = np.where(opens, automaton.start, _previous(segment))
    may_keep = automaton.may_keep[previous, segment]
    indices = np.empty((automaton.depth, len(segment)), np.int64)
    is_used_up: Array | bool = False  # whether the block inside has had all its rounds
    for depth in reversed(range(automaton.depth)):
        block, unit = automaton.block[depth], automaton.unit[depth]
        begins_round = (may_keep <= depth) | is_used_up
        enters_block = block[previous] != block[segment]
        own = unit[segment] * len(segment) + enters_block.cumsum()
        indices[depth] = count_earlier(own, begins_round) + begins_round - 1
        if depth:
            rounds_before, index = np.divmod(
                indices[depth], automaton.count[depth][segment].clip(1)
            )
            indices[depth], is_used_up = index, begins_round & (rounds_before > 0) & (index == 0)
    return indices


def padding_index(automaton: Automaton, segment: Array, opens: Array, real: Array) -> Array:
    """For a layout that does not nest: the index that each span would have if it were real.

    A span that is not real moves no later one on, and counts on only in the block at hand.
    """
    numbers, document = np.arange(len(segment)), opens.cumsum()
    last_real = np.maximum.accumulate(np.append(0, numbers * real)[:-1])
    follows_one = real[last_real] & (last_real < numbers) & (document[last_real] == document)
    may_keep = automaton.may_keep[
        np.where(follows_one, segment[last_real], automaton.start), segment
    ]
    own = automaton.unit[0][segment] * len(segment) + document
    index = count_earlier(own, real & (may_keep < 1)) - (may_keep == 1)
    goes_on = automaton.is_mixed[0][segment] | (may_keep >= 0)
    return np.where(goes_on & (automaton.most_spans[segment] != 1), index, 0)


def steps_into(automaton: Automaton, segment: Array, indices: Array, opens: Array) -> Steps:
    """The step into each span from the one before it in its document."""
    previous = np.where(opens, automaton.start, _previous(segment))
    previous_indices = np.where(opens, 0, _previous(indices))
    kept, begun = np.zeros(len(segment), np.int64), np.empty_like(indices)
    begins_round = opens
    for depth, index in enumerate(indices):
        unit, outer_round = automaton.unit[depth][segment], begins_round.cumsum()
        # A unit has begun one round more than the index of its latest span in the outer round.
        order = unit.argsort(kind="stable")
        has_none = changes(unit[order], outer_round[order])
        begun[depth][order] = np.where(has_none, 0, _previous(index[order]) + 1)
        begins_round = changes(unit, index, heads=begins_round)
        kept += ~begins_round
    return Steps(previous, previous_indices, segment, indices, kept, begun)


def hides_a_round(automaton: Automaton, steps: Steps) -> Array:
    """Which steps begin an inner round where labels would be the same for an outer one."""
    hides = np.zeros(len(steps.segment), bool)
    for depth in range(1, automaton.depth):
        block = automaton.block[depth]
        may_hide = automaton.fills_a_round[depth] & (automaton.count[depth] == UNLIMITED)
        stays_in_block = block[steps.previous] == block[steps.segment]
        hides |= may_hide[steps.segment] & stays_in_block & (steps.kept == depth)
    return hides


def _previous(values: Array) -> Array:
    return np.concatenate((values[..., -1:], values[..., :-1]), axis=-1)
