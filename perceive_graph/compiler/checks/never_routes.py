"""Where in the graph of segments a chain that breaks a `never` check could run."""

import networkx as nx

from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.graph import Graph


class Routes:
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
