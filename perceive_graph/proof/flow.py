"""The graph of segments: an edge wherever a token of one may depend on a token of another."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

import networkx as nx

from perceive_graph.model import Check, Clause, Definition
from perceive_graph.proof.solver import Undecided, negated
from perceive_graph.proof.world import World

Graph: TypeAlias = "nx.DiGraph[str]"


class Flow:
    """Covers every sequence, and all values of the params that are not fixed."""

    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self.definition, self.fixed = definition, fixed
        self.clauses = definition.clauses_in_any_layer(fixed)

    def world(self) -> World:
        """A new solver for each question, so that no verdict depends on the ones before it."""
        return World(self.definition, self.fixed)

    def joining(self, queries: Collection[str], keys: Collection[str]) -> list[Clause]:
        return [clause for clause in self.clauses if clause.joins(queries, keys)]

    @cached_property
    def attention(self) -> Graph:
        layout = self.definition.layout
        block = {each.name: number for number, b in enumerate(layout) for each in b.segments}
        graph: Graph = nx.DiGraph()
        graph.add_nodes_from(block)
        graph.add_edges_from(
            (query, key)
            for clause in self.clauses
            for query in clause.queries
            for key in clause.keys
            if not (clause.causal and block[key] > block[query])
        )
        return graph

    @cached_property
    def sampling(self) -> list[tuple[str, str]]:
        """Each generated segment, with each segment that may stand right before its tokens."""
        names = list(self.definition.segments)
        generated = [name for name in names if self.definition.segments[name].generated]
        edges: list[tuple[str, str]] = []
        if not generated:
            return edges
        world = self.world()
        query, key = world.some_token(generated), world.some_token()
        world.solver.assume(world.sampled_from(query, key))
        with suppress(Undecided):
            while found := world.solver.example([], [query.segment, key.segment]):
                edges.append((names[found[0]], names[found[1]]))
                pair = f"(and (= {query.segment} {found[0]}) (= {key.segment} {found[1]}))"
                world.solver.assume(negated(pair))
            return edges
        return [(name, other) for name in generated for other in names]

    @cached_property
    def with_sampling(self) -> Graph:
        graph = self.attention.copy()
        graph.add_edges_from(self.sampling)
        return graph


class Routes:
    """Where in the graph of segments a chain that breaks a `never` check could run."""

    def __init__(self, flow: Flow, check: Check) -> None:
        graph = flow.with_sampling if check.sampling else flow.attention
        self.sources, self.targets = list(check.sources), list(check.targets)
        # Only a segment wholly inside `via` is sure to stop a chain.
        stops = {name for name, test in (check.via or {}).items() if test is True}
        if check.claim == "never sees":
            stops = set(graph)
        onward: Graph = nx.DiGraph(edge for edge in graph.edges if edge[0] not in stops)
        onward.add_nodes_from(graph)
        first = list(dict.fromkeys(key for source in self.sources for key in graph[source]))
        self._after_first = _distances(onward, first)
        self._to_target = _distances(onward.reverse(copy=False), self.targets)
        self.inner = [
            name
            for name in graph
            if name in self._after_first and name in self._to_target and name not in stops
        ]
        reached = [self._after_first[name] for name in self.targets if name in self._after_first]
        self.fewest_hops = 1 + min(reached) if reached else None

    def inner_at(self, hop: int, hops: int) -> list[str]:
        """The segments where a chain of `hops` may stand after `hop` of them."""
        return [
            name
            for name in self.inner
            if self._after_first[name] < hop and self._to_target[name] <= hops - hop
        ]


def _distances(graph: Graph, origins: list[str]) -> dict[str, int]:
    layers = enumerate(nx.bfs_layers(graph, origins))
    return {name: distance for distance, layer in layers for name in layer}
