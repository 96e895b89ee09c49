"""Packs clauses into as few lanes as their form allows. No data is needed for this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import CAUSALLY, Clause, Comparison, Selection
from perceive_graph.compiler.ir.expr import Var
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.marks import Marks, reads_only_index

_BITS_PER_WORD = 31
_KEY_INDEX = Var("key", "index")


class Form(NamedTuple):
    """What clauses must share for one interval per row to serve them all."""

    causal: bool
    on_index: frozenset[Comparison]  # settled once per span
    on_tokens: tuple[Comparison, ...]
    order: str  # names the segments along which the index never decreases
    word: int  # which column of key bits


class Part(NamedTuple):
    """A clause whose keys have been given a bit."""

    queries: Selection
    marks: Marks
    bit: int
    form: Form


@dataclass
class LanePlan:
    word: int
    on_tokens: tuple[Comparison, ...]
    parts: list[Part] = field(default_factory=list)
    query_segments: set[str] = field(default_factory=set)


class Plan:
    def __init__(self, clauses: list[Clause], instance: Instance, self_edges: bool) -> None:
        ids = instance.definition.segment_ids
        key_sets: dict[frozenset[object], int] = {}
        words: list[list[tuple[Selection, int]]] = []
        by_form: dict[Form, list[Part]] = {}
        for clause in clauses:
            for order, keys in _split_by_order(clause, instance).items():
                number = key_sets.setdefault(frozenset(keys.items()), len(key_sets))
                word, bit = number // _BITS_PER_WORD, 1 << number % _BITS_PER_WORD
                words += [[]] * (word == len(words))
                words[word].append((keys, bit))
                on_index = frozenset(filter(_is_on_index, clause.comparisons))
                on_tokens = tuple(
                    each for each in clause.comparisons if each not in {*on_index, CAUSALLY}
                )
                form = Form(clause.causal, on_index, on_tokens, order, word)
                part = Part(clause.queries, Marks([(clause.queries, bit)], ids), bit, form)
                by_form.setdefault(form, []).append(part)
        self.self_edges = self_edges
        self.lanes = _pack(by_form)
        self.key_marks = [Marks(word, ids) for word in words]
        self.query_marks = [
            Marks([(part.queries, part.bit) for part in lane.parts], ids) for lane in self.lanes
        ]
        self.rows_read_tokens = any(marks.reads_tokens for marks in self.query_marks) or any(
            lane.on_tokens for lane in self.lanes
        )


@lru_cache(maxsize=256)
def plan_for(instance: Instance, layer: str | None) -> Plan:
    return Plan(instance.clauses(layer), instance, instance.definition.self_edges)


def _is_on_index(comparison: Comparison) -> bool:
    return comparison.key == _KEY_INDEX and reads_only_index(comparison.query)


def _split_by_order(clause: Clause, instance: Instance) -> Mapping[str, Selection]:
    """The clause's keys, in sets within which a range of indices is a run of spans."""
    if not any(map(_is_on_index, clause.comparisons)):
        return {"": clause.keys}
    split: dict[str, dict[str, object]] = {}
    for name in clause.keys:
        block = instance.definition.block_of[name]
        split.setdefault(name if block.kind == "mix" else block.segments[0].name, {})[name] = None
    return {order: {name: clause.keys[name] for name in names} for order, names in split.items()}


def _pack(by_form: Mapping[Form, list[Part]]) -> list[LanePlan]:
    """Forms share a lane if no segment is a query of both."""
    lanes: list[LanePlan] = []
    for form, parts in by_form.items():
        segments = {name for part in parts for name in part.queries}
        for lane in lanes:
            alike = (lane.word, lane.on_tokens) == (form.word, form.on_tokens)
            if alike and not lane.query_segments & segments:
                break
        else:
            lanes.append(lane := LanePlan(form.word, form.on_tokens))
        lane.parts += parts
        lane.query_segments |= segments
    return lanes
