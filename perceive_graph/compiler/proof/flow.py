"""The graph of segments: an edge wherever a token of one may depend on a token of another."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

import networkx as nx

from perceive_graph.compiler.ir.definition import LATER, Clause, Definition
from perceive_graph.compiler.proof.solver import Undecided
from perceive_graph.compiler.proof.world import World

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
        block = self.definition.block_numbers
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
    def looks_only_back(self) -> bool:
        """Whether it is certain that no token sees a later one."""
        block = self.definition.block_numbers
        doubtful = [
            clause
            for clause in self.clauses
            if not clause.causal
            and max(map(block.__getitem__, clause.keys))
            >= min(map(block.__getitem__, clause.queries))
        ]
        if not doubtful:
            return True
        world = self.world()

        def may_look_ahead(clause: Clause) -> bool:
            with world.assuming():
                ends = world.some_token(clause.queries), world.some_token(clause.keys)
                return world.solver.maybe(world.sees([clause], *ends), world.test(LATER, *ends))

        return not any(map(may_look_ahead, doubtful))

    @cached_property
    def sampling(self) -> list[tuple[str, str]]:
        """Each generated segment, with each segment that may stand right before its tokens."""
        names = list(self.definition.segments)
        generated = [name for name in names if self.definition.segments[name].generated]
        if not generated:
            return []
        world = self.world()
        query, key = world.some_token(generated), world.some_token()
        world.solver.assume(world.sampled_from(query, key))
        with suppress(Undecided):
            return [pair[:2] for pair in world.segment_pairs(query, key)]
        return [(name, other) for name in generated for other in names]

    @cached_property
    def with_sampling(self) -> Graph:
        graph = self.attention.copy()
        graph.add_edges_from(self.sampling)
        return graph
