"""A spec as a networkx graph of spans."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import networkx as nx
import numpy as np

from perceive_graph.compiler.ir.definition import CAUSALLY, Clause, Rule
from perceive_graph.compiler.ir.expr import Expr, Op, Var, evaluate, make, variables
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.flow import Graph
from perceive_graph.compiler.proof.world import Token, World
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError

_SOLVED_EDGES = 2_000  # past so many doubtful edges, the rest are kept unasked
_SPAN_PAIRS = 2**26


class _Nodes(NamedTuple):
    """The nodes of one segment."""

    names: list[str]
    is_counted: bool  # one node per span; otherwise one for the whole segment
    block: int
    slot: int


def span_graph(instance: Instance, layer: str | None = None, exact: bool = True) -> Graph:
    """An edge from each span to each that it may see, in one kind of layer or in any.

    Without `exact`, edges that only the solver could rule out are kept.
    """
    definition = instance.definition
    graph: Graph = nx.DiGraph(name=definition.name, params=dict(instance.params))
    nodes = {}
    for number, (block, count) in enumerate(zip(instance.layout, instance.counts, strict=True)):
        if (count or 0) ** 2 > _SPAN_PAIRS:
            raise SpecError(f"{count:,} repeats are too many for a graph of spans", block.place)
        for slot, segment in enumerate(block.segments):
            spans = [definition.span_name(segment.name, index) for index in range(count or 0)]
            names = [segment.name] if count is None else spans
            nodes[segment.name] = _Nodes(names, count is not None, number, slot)
        for index in range(1 if count is None else count):
            for segment in block.segments:
                facts = {"segment": segment.name, "index": None if count is None else index}
                graph.add_node(
                    nodes[segment.name].names[index], **facts, generated=segment.generated
                )

    finder = _EdgeFinder(instance, nodes, _SOLVED_EDGES if exact else 0)
    rules: dict[tuple[str, str], tuple[Rule, ...]] = {}
    clauses = instance.clauses(layer) if layer else definition.clauses_in_any_layer(instance.params)
    for clause in clauses:
        for edge in finder.edges(clause):
            known = rules.get(edge, ())
            rules[edge] = known if clause.rule in known else (*known, clause.rule)
            if len(rules) > limits.GRAPH_EDGES:
                message = f"a graph may have at most {limits.GRAPH_EDGES:,} edges"
                raise SpecError(message, clause.rule.place)
    graph.add_edges_from(
        (*edge, {"rule": own[0].text, "line": own[0].place.line, "rules": own})
        for edge, own in rules.items()
    )
    return graph


class _EdgeFinder:
    def __init__(self, instance: Instance, nodes: dict[str, _Nodes], questions: int) -> None:
        self.instance, self.nodes, self.questions = instance, nodes, questions

    def edges(self, clause: Clause) -> Iterator[tuple[str, str]]:
        for query in clause.queries:
            for key in clause.keys:
                yield from self._between(clause, query, key)

    def _between(self, clause: Clause, query: str, key: str) -> Iterator[tuple[str, str]]:
        rows, columns = self.nodes[query], self.nodes[key]
        longest = [self.instance.lengths[name][1] for name in (query, key)]
        if 0 in longest or (clause.causal and columns.block > rows.block):
            return
        indices: dict[Var, Any] = {}
        if rows.is_counted:
            indices[Var("query", "index")] = np.arange(len(rows.names))[:, None]
        if columns.is_counted:
            indices[Var("key", "index")] = np.arange(len(columns.names))
        related = [make(c.op, c.key, c.query) for c in clause.comparisons if c != CAUSALLY]
        test = make("all", clause.queries[query], clause.keys[key], *related)
        seen = np.ones((len(rows.names), len(columns.names)), bool)
        seen &= evaluate(_on_indices(test, set(indices)), indices.__getitem__)
        if rows.is_counted and rows.block == columns.block:
            if clause.causal:
                seen = np.tril(seen, -(columns.slot > rows.slot))
            if query == key and longest[0] == 1:
                np.fill_diagonal(seen, False)
        is_certain = len(indices) == 2 and indices.keys() >= set(variables(test))
        for row, column in zip(*(axis.tolist() for axis in seen.nonzero()), strict=True):
            if is_certain or self._may_exist(clause, (query, row), (key, column)):
                yield rows.names[row], columns.names[column]

    @cached_property
    def _world(self) -> tuple[World, Token, Token]:
        world = World(self.instance.definition, self.instance.params)
        query, key = world.some_token(), world.some_token()
        world.solver.assume(f"(not {query.same(key)})")
        return world, query, key

    def _may_exist(self, clause: Clause, *ends: tuple[str, int]) -> bool:
        self.questions -= 1
        if self.questions < 0:
            return True
        world, *tokens = self._world
        facts = [world.sees([clause], *tokens)]
        for token, (segment, index) in zip(tokens, ends, strict=True):
            facts.append(world.within([segment], token))
            facts += [f"(= {token.index} {index})"] * self.nodes[segment].is_counted
        return world.solver.maybe(*facts)


def _on_indices(test: Expr, known: set[Var]) -> Expr:
    """The test, with each comparison that reads anything else taken to hold."""
    if isinstance(test, Op) and test.op in ("all", "any"):
        return make(test.op, *(_on_indices(part, known) for part in test.args))
    return test if known.issuperset(variables(test)) else True
