"""Finds the spans of valid tokens in labels, and numbers them."""

from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.layout.automaton import UNLIMITED, Automaton
from perceive_graph.compiler.support.arrays import (
    Array,
    count_earlier,
    offsets_within,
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
    size = np.where(is_fixed & (automaton.count != 1), automaton.shortest, UNLIMITED)[runs.segment]
    if not (runs.length > size).any():
        return runs
    pieces = -(-runs.length // size)
    piece = offsets_within(pieces)
    first = runs.first.repeat(pieces) + piece * size.repeat(pieces)
    length = widths_from(first, runs.first[-1] + runs.length[-1])
    opens = runs.opens.repeat(pieces) & (piece == 0)
    return Runs(first, length, runs.segment.repeat(pieces), opens)


def lowest_indices(
    automaton: Automaton, segment: Array, opens: Array, real: Array | None = None
) -> Array:
    """The lowest indices that spans of these segments can have. `opens` marks each document.

    A span that is not `real` moves no later one on, and counts on only in the block at hand.
    """
    numbers = np.arange(len(segment))
    real = np.ones(len(segment), bool) if real is None else real
    document = opens.cumsum()
    last_real = np.maximum.accumulate(np.append(0, numbers * real)[:-1])
    follows_one = real[last_real] & (last_real < numbers) & (document[last_real] == document)
    previous = np.where(follows_one, segment[last_real], automaton.start)

    begins_round = real & ~automaton.continues_round(previous, segment)
    rounds = count_earlier(automaton.unit[segment] * len(segment) + document, begins_round)
    index = automaton.next_index(previous, segment, rounds)
    goes_on = automaton.is_mixed[segment] | ~automaton.comes_too_late(previous, segment)
    return np.where(real | (goes_on & (automaton.count[segment] != 1)), index, 0)
