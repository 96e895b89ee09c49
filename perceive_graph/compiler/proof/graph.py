"""Who may see whom, as the networkx graph that checks, warnings, pictures and `dag()` share."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeAlias

import networkx as nx
import numpy as np

from perceive_graph.compiler.ir.definition import CAUSALLY, Clause, Definition, Rule, param_values
from perceive_graph.compiler.ir.expr import Expr, Op, Var, make, variables
from perceive_graph.compiler.lowering.tokens import evaluate_exactly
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


class _Nodes(NamedTuple):
    """The nodes of one segment."""

    names: list[str]
    ranks: list[int]  # all tokens of a node stand after those of any node with a lower rank
    are_spans: bool  # otherwise there is one node, for the whole segment
    longest: Expr | None  # of a span


def attention_graph(
    definition: Definition,
    fixed: Mapping[str, int],
    layer: str | None = None,
    *,
    spans_below: int | None = None,
    exact: bool = True,
) -> Graph:
    """An edge from each node to each that it may see, in one kind of layer or in any.

    It covers all values of the params that are not `fixed`. A node is a span where the number of
    spans is known and less than `spans_below`, and otherwise a segment. Without `exact`, edges
    that only the solver could rule out are kept.
    """
    graph: Graph = nx.DiGraph(name=definition.name, params=dict(fixed))
    nodes = _add_nodes(graph, definition, fixed, spans_below)
    questions = min(_MOST_QUESTIONS, _MOST_WORK // len(nodes)) if exact else 0
    finder = _EdgeFinder(definition, fixed, nodes, questions)
    if layer:
        clauses = definition.clauses_given(fixed, layer)
    else:
        clauses = definition.clauses_in_any_layer(fixed)
    for edge, rules in in_worker(lambda: finder.rules_by_edge(clauses)).items():
        graph.add_edge(*edge, rule=rules[0].text, line=rules[0].place.line, rules=tuple(rules))
    return graph


def clauses_by_rule(clauses: list[Clause]) -> dict[Rule, list[Clause]]:
    grouped: dict[Rule, list[Clause]] = {}
    for clause in clauses:
        grouped.setdefault(clause.rule, []).append(clause)
    return grouped


def _add_nodes(
    graph: Graph, definition: Definition, fixed: Mapping[str, int], spans_below: int | None
) -> dict[str, _Nodes]:
    nodes = {}
    for block in definition.layout_given(param_values(fixed)):
        count = block.count if isinstance(block.count, int) else None
        if count is not None and spans_below is not None and max(count, 0) >= spans_below:
            count = None
        if count is not None and count > _MOST_REPEATS:
            raise SpecError(f"{count:,} repeats are too many for a graph of spans", block.place)
        for segment in block.segments:
            nodes[segment.name] = _Nodes([], [], count is not None, segment.max_length)
        first_rank = len(graph)
        for index, segment in product([None] if count is None else range(count), block.segments):
            name = segment.name if index is None else definition.span_name(segment.name, index)
            nodes[segment.name].names.append(name)
            nodes[segment.name].ranks.append(first_rank if index is None else len(graph))
            graph.add_node(name, segment=segment.name, index=index, generated=segment.generated)
    return nodes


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
            pairs, are_certain = _by_index(tests, rows, columns)
            for row, column in pairs:
                looks_ahead = columns.ranks[column] > rows.ranks[row]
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
        for token, (segment, index) in zip(tokens, ends, strict=True):
            facts.append(sequence.within([segment], token))
            if self.nodes[segment].are_spans:
                facts.append(f"(= {token.index} {index})")
        return sequence.solver.maybe(*facts)


def _by_index(
    tests: tuple[Expr, ...], rows: _Nodes, columns: _Nodes
) -> tuple[Iterator[tuple[int, int]], bool]:
    """The pairs of nodes whose indices may pass the tests, and whether they certainly do."""
    shape = len(rows.names), len(columns.names)
    indices: dict[Var, Array] = {}
    if rows.are_spans:
        indices[Var("query", "index")] = np.arange(shape[0])[:, None]
    if columns.are_spans:
        indices[Var("key", "index")] = np.arange(shape[1])
    if indices:
        test = make("all", *tests)
        with suppress(BindError):  # what may overflow 64 bits is left to the solver
            passes = evaluate_exactly(_on_indices(test, set(indices)), indices.__getitem__)
            pairs = (axis.tolist() for axis in np.broadcast_to(passes, shape).nonzero())
            are_certain = len(indices) == 2 and indices.keys() >= set(variables(test))
            return zip(*pairs, strict=True), are_certain
    return product(range(shape[0]), range(shape[1])), False


def _on_indices(test: Expr, known: set[Var]) -> Expr:
    """The test, with each comparison that reads anything else taken to hold."""
    if isinstance(test, Op) and test.op in ("all", "any"):
        return make(test.op, *(_on_indices(part, known) for part in test.args))
    return test if known.issuperset(variables(test)) else True
