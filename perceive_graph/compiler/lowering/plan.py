"""Packs clauses into as few lanes as their form allows. No data is needed for this."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.ir.definition import (
    CAUSALLY,
    INDEX_FIELDS,
    Clause,
    Comparison,
    Selection,
)
from perceive_graph.compiler.ir.expr import Expr, Var
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.lowering.selector_bits import SelectorBits, reads_only_indices
from perceive_graph.compiler.support.arrays import Array

BITS_PER_WORD = 31


class IntervalForm(NamedTuple):
    """What clauses must share for one interval per row to serve them all."""

    causal: bool
    on_indices: tuple[frozenset[Comparison], ...]  # by depth; they are settled once per span
    on_tokens: tuple[Comparison, ...]
    unit: int | None  # with `on_indices`: the unit at their last depth that holds all the keys
    word: int  # which column of key bits


class PlannedClause(NamedTuple):
    """A clause whose keys have been given a bit."""

    queries: Selection
    is_query: Array  # by segment
    bit: int
    form: IntervalForm


@dataclass
class LanePlan:
    word: int
    on_tokens: tuple[Comparison, ...]
    clauses: list[PlannedClause] = field(default_factory=list)
    query_segments: set[str] = field(default_factory=set)


class MaskPlan:
    def __init__(self, clauses: list[Clause], instance: Instance, self_edges: bool) -> None:
        ids = instance.definition.segment_ids
        key_sets: dict[frozenset[object], int] = {}
        words: dict[int, list[tuple[Selection, int]]] = defaultdict(list)
        by_form: dict[IntervalForm, list[PlannedClause]] = defaultdict(list)
        for clause in clauses:
            on_indices = _on_indices(clause, instance.definition.nesting)
            settled = {CAUSALLY}.union(*on_indices)
            on_tokens = tuple(each for each in clause.comparisons if each not in settled)
            is_query = np.array([name in clause.queries for name in ids] + [False])
            for unit, keys in _keys_by_unit(clause, len(on_indices), instance).items():
                number = key_sets.setdefault(frozenset(keys.items()), len(key_sets))
                word, bit = number // BITS_PER_WORD, 1 << number % BITS_PER_WORD
                words[word].append((keys, bit))
                form = IntervalForm(clause.causal, on_indices, on_tokens, unit, word)
                by_form[form].append(PlannedClause(clause.queries, is_query, bit, form))
        self.self_edges = self_edges
        self.lanes = _pack(by_form)
        self.bits = [SelectorBits(word, ids) for word in words.values()]
        self.wants = [
            SelectorBits([(each.queries, each.bit) for each in lane.clauses], ids)
            for lane in self.lanes
        ]


@lru_cache(maxsize=256)
def plan_for(instance: Instance, layer: str | None, head: str | None = None) -> MaskPlan:
    return MaskPlan(instance.clauses(layer, head), instance, instance.definition.self_edges)


def _on_indices(clause: Clause, depth: int) -> tuple[frozenset[Comparison], ...]:
    """The comparisons of indices that leave a run of spans, from the outermost depth inwards.

    An inner index rises only within one outer round, so each depth but the last must be pinned.
    """
    by_depth = []
    for field_name in INDEX_FIELDS[:depth]:
        found = frozenset(
            each
            for each in clause.comparisons
            if each.key == Var("key", field_name) and reads_only_indices(each.query)
        )
        if found:
            by_depth.append(found)
        if not any(each.op == "==" for each in found):
            break
    return tuple(by_depth)


def _keys_by_unit(
    clause: Clause, depths: int, instance: Instance
) -> Mapping[int | None, Selection]:
    """An index rises only within a unit, so only there is a range of indices a run of spans."""
    if not depths:
        return {None: clause.keys}
    units, ids = automaton_of(instance).unit[depths - 1], instance.definition.segment_ids
    by_unit: dict[int | None, dict[str, Expr]] = defaultdict(dict)
    for name, test in clause.keys.items():
        by_unit[int(units[ids[name]])][name] = test
    return by_unit


def _pack(by_form: Mapping[IntervalForm, list[PlannedClause]]) -> list[LanePlan]:
    """Forms share a lane if no segment is a query of both."""
    lanes: list[LanePlan] = []
    alike: dict[object, list[LanePlan]] = defaultdict(list)
    for form, clauses in by_form.items():
        segments = {name for clause in clauses for name in clause.queries}
        candidates = alike[form.word, form.on_tokens]
        lane = next((each for each in candidates if each.query_segments.isdisjoint(segments)), None)
        if lane is None:
            lane = LanePlan(form.word, form.on_tokens)
            lanes.append(lane)
            candidates.append(lane)
        lane.clauses += clauses
        lane.query_segments |= segments
    return lanes
