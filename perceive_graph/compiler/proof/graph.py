"""Who may see whom, as the networkx graph that checks, warnings, pictures and `dag()` share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, product
from typing import TypeAlias

import networkx as nx
import numpy as np

from perceive_graph.compiler.ir.definition import (
    CAUSALLY,
    Block,
    Clause,
    Definition,
    Rule,
    Segment,
    index_field,
    param_values,
)
from perceive_graph.compiler.ir.expr import Expr, Op, Var, make, variables
from perceive_graph.compiler.lowering.tokens import evaluate_exactly
from perceive_graph.compiler.proof.places import at_depth
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.solver.solver import negated
from perceive_graph.compiler.solver.threads import in_worker
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, SpecError

Graph: TypeAlias = "nx.DiGraph[str]"

_MOST_QUESTIONS = 2_000  # to the solver, after which doubtful edges are kept
_MOST_WORK = 50_000  # questions times segments, since each segment makes a question harder
_MOST_REPEATS = 8_192


@dataclass
class _Nodes:
    """The nodes of one segment, each with the first and last place that its tokens may have."""

    longest: Expr | None  # of a span
    are_spans: bool = True  # otherwise there is one node, for the whole segment
    names: list[str] = field(default_factory=list)
    indices: list[tuple[int, ...]] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)
    lasts: list[int] = field(default_factory=list)

    def indices_at(self, depth: int) -> Array:
        return np.array([at_depth(each, depth) for each in self.indices], np.int64)


def attention_graph(
    definition: Definition,
    fixed: Mapping[str, int],
    layer: str | None = None,
    head: str | None = None,
    *,
    spans_below: int | None = None,
    exact: bool = True,
) -> Graph:
    """An edge from each node to each that it may see, in one kind of layer and head or in any.

    It covers all values of the params that are not `fixed`. A node is a span where the number of
    spans is known and less than `spans_below`, and otherwise a segment. Without `exact`, edges
    that only the solver could rule out are kept.
    """
    graph: Graph = nx.DiGraph(name=definition.name, params=dict(fixed))
    nodes = _NodeFinder(graph, definition, fixed, spans_below).nodes
    questions = min(_MOST_QUESTIONS, _MOST_WORK // len(nodes)) if exact else 0
    finder = _EdgeFinder(definition, fixed, nodes, questions)
    clauses: list[Clause] = []
    for kind in [layer] if layer else definition.layer_kinds_or_none:
        clauses += [c for c in definition.clauses_given(fixed, kind, head) if c not in clauses]
    for edge, rules in in_worker(lambda: finder.rules_by_edge(clauses)).items():
        graph.add_edge(*edge, rule=rules[0].text, line=rules[0].place.line, rules=tuple(rules))
    return graph


def clauses_by_rule(clauses: list[Clause]) -> dict[Rule, list[Clause]]:
    grouped: dict[Rule, list[Clause]] = {}
    for clause in clauses:
        grouped.setdefault(clause.rule, []).append(clause)
    return grouped


class _NodeFinder:
    """Walks through the rounds of each block whose spans are few and known."""

    def __init__(
        self,
        graph: Graph,
        definition: Definition,
        fixed: Mapping[str, int],
        spans_below: int | None,
    ) -> None:
        self.graph, self.definition, self.spans_below = graph, definition, spans_below
        layout = definition.layout_given(param_values(fixed))
        self.nodes = {s.name: _Nodes(s.max_length) for block in layout for s in block.segments}
        self._places = count()
        for block in layout:
            self._walk(block, (), 1)

    def _walk(self, block: Block, outer: tuple[int, ...], visits: int) -> None:
        rounds = max(block.count, 0) if isinstance(block.count, int) else None
        if rounds is None or (self.spans_below is not None and rounds * visits >= self.spans_below):
            self._add_whole(block.segments)
            return
        if rounds * visits > _MOST_REPEATS:
            message = f"{rounds * visits:,} repeats are too many for a graph of spans"
            raise SpecError(message, block.place)
        for index, part in product(range(rounds), block.parts):
            indices = outer if block.is_lone else (*outer, index)
            if isinstance(part, Block):
                self._walk(part, indices, rounds * visits)
            else:
                self._add(part, indices, next(self._places))

    def _add_whole(self, segments: Sequence[Segment]) -> None:
        place = next(self._places)
        for segment in segments:
            nodes = self.nodes[segment.name]
            if not nodes.names:
                self._add(segment, None, place)
            nodes.are_spans, nodes.lasts = False, [place]

    def _add(self, segment: Segment, indices: tuple[int, ...] | None, place: int) -> None:
        name, index = segment.name, None
        if indices is not None:
            name, index = self.definition.span_name(name, indices), at_depth(indices, 0)
        nodes = self.nodes[segment.name]
        nodes.names.append(name)
        nodes.indices.append(indices or ())
        nodes.firsts.append(place)
        nodes.lasts.append(place)
        self.graph.add_node(
            name, segment=segment.name, index=index, indices=indices, generated=segment.generated
        )


class _EdgeFinder:
    """Rules out what it can by order and index, and puts the doubtful edges to the solver."""

    def __init__(
        self,
        definition: Definition,
        fixed: Mapping[str, int],
        nodes: dict[str, _Nodes],
        questions: int,
    ) -> None:
        self.definition, self.fixed = definition, fixed
        self.nodes, self.questions_left = nodes, questions

    def rules_by_edge(self, clauses: list[Clause]) -> dict[tuple[str, str], list[Rule]]:
        found: dict[tuple[str, str], list[Rule]] = {}
        for rule, own in clauses_by_rule(clauses).items():
            for edge in (edge for clause in own for edge in self._edges(clause)):
                rules = found.setdefault(edge, [])
                if not rules or rules[-1] is not rule:
                    rules.append(rule)
                if len(found) > limits.GRAPH_EDGES:
                    message = f"a graph may have at most {limits.GRAPH_EDGES:,} edges"
                    raise SpecError(message, rule.place)
        return found

    def _edges(self, clause: Clause) -> Iterator[tuple[str, str]]:
        related = [make(c.op, c.key, c.query) for c in clause.comparisons if c != CAUSALLY]
        is_causal = clause.causal
        for query, key in product(clause.queries, clause.keys):
            rows, columns = self.nodes[query], self.nodes[key]
            if 0 in (rows.longest, columns.longest):
                continue
            tests = clause.queries[query], clause.keys[key], *related
            pairs, are_certain = _by_index(tests, rows, columns, self.definition.nesting)
            for row, column in pairs:
                looks_ahead = columns.firsts[column] > rows.lasts[row]
                is_own_token = (
                    (query, row) == (key, column) and rows.are_spans and rows.longest == 1
                )
                if (is_causal and looks_ahead) or is_own_token:
                    continue
                if are_certain or self._may_exist(clause, (query, row), (key, column)):
                    yield rows.names[row], columns.names[column]

    @cached_property
    def _two_tokens(self) -> tuple[SymbolicSequence, SymbolicToken, SymbolicToken]:
        sequence = SymbolicSequence(self.definition, self.fixed)
        query, key = sequence.some_token(), sequence.some_token()
        sequence.solver.assume(negated(query.same(key)))
        return sequence, query, key

    def _may_exist(self, clause: Clause, *ends: tuple[str, int]) -> bool:
        if self.questions_left == 0:
            return True
        self.questions_left -= 1
        sequence, *tokens = self._two_tokens
        facts = [sequence.sees([clause], *tokens)]
        for token, (segment, node) in zip(tokens, ends, strict=True):
            facts.append(sequence.within([segment], token))
            if self.nodes[segment].are_spans:
                indices = zip(token.indices, self.nodes[segment].indices[node], strict=False)
                facts += [f"(= {term} {index})" for term, index in indices]
        return sequence.solver.maybe(*facts)


def _by_index(
    tests: tuple[Expr, ...], rows: _Nodes, columns: _Nodes, depths: int
) -> tuple[Iterator[tuple[int, int]], bool]:
    """The pairs of nodes whose indices may pass the tests, and whether they certainly do."""
    shape = len(rows.names), len(columns.names)
    indices: dict[Var, Array] = {}
    for depth in range(depths):
        if rows.are_spans:
            indices[Var("query", index_field(depth))] = rows.indices_at(depth)[:, None]
        if columns.are_spans:
            indices[Var("key", index_field(depth))] = columns.indices_at(depth)
    if indices:
        test = make("all", *tests)
        with suppress(BindError):  # what may overflow 64 bits is left to the solver
            passes = evaluate_exactly(_on_indices(test, set(indices)), indices.__getitem__)
            pairs = (axis.tolist() for axis in np.broadcast_to(passes, shape).nonzero())
            are_spans = rows.are_spans and columns.are_spans
            are_certain = are_spans and indices.keys() >= set(variables(test))
            return zip(*pairs, strict=True), are_certain
    return product(range(shape[0]), range(shape[1])), False


def _on_indices(test: Expr, known: set[Var]) -> Expr:
    """The test, with each comparison that reads anything else taken to hold."""
    if isinstance(test, Op) and test.op in ("all", "any"):
        return make(test.op, *(_on_indices(part, known) for part in test.args))
    return test if known.issuperset(variables(test)) else True
