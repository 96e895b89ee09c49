"""Places a graph in layers. Arrows that skip a layer travel on buses down either side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple

import networkx as nx

from perceive_graph.pictures.flow import Arrow

_NODE_GAP, _FIRST_BUS_GAP, _BUS_GAP = 18.0, 17.0, 7.0


@dataclass
class Bus:
    """It stands for an arrow from each of `seen` to each of `seers` that lies further down."""

    kind: str
    seen: list[str]
    seers: list[str]
    x: float = 0.0  # left of the layers if negative


class Layering(NamedTuple):
    rows: list[list[str]]
    layer: dict[str, int]
    x: dict[str, float]  # each layer is centred on 0
    direct: list[Arrow]  # within a layer, or to the next
    buses: list[Bus]


def in_layers(widths: Mapping[str, float], arrows: Sequence[Arrow]) -> Layering:
    """Each node lies below all that it sees, and the members of a cycle lie side by side."""
    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(widths)
    graph.add_edges_from((arrow.seen, arrow.seer) for arrow in arrows)
    dag = nx.condensation(graph)
    order = {name: number for number, name in enumerate(widths)}
    rows: list[list[str]] = []
    x: dict[str, float] = {}
    halves = []

    def wanted(cycle: list[str]) -> tuple[float, int]:
        above = [x[seen] for name in cycle for seen in graph.predecessors(name) if seen in x]
        return fmean(above or [0]), order[cycle[0]]

    for parts in nx.topological_generations(dag):
        cycles = [sorted(dag.nodes[part]["members"], key=order.__getitem__) for part in parts]
        rows.append([name for cycle in sorted(cycles, key=wanted) for name in cycle])
        ends = list(accumulate(widths[name] + _NODE_GAP for name in rows[-1]))
        halves.append((ends[-1] - _NODE_GAP) / 2)
        for name, end in zip(rows[-1], ends, strict=True):
            x[name] = end - _NODE_GAP - widths[name] / 2 - halves[-1]
    layer = {name: number for number, row in enumerate(rows) for name in row}
    buses = _buses(arrows, layer)
    _place(buses, layer, x, halves)
    direct = [arrow for arrow in arrows if layer[arrow.seer] <= layer[arrow.seen] + 1]
    return Layering(rows, layer, x, direct, buses)


def carried(bus: Bus, layer: Mapping[str, int]) -> set[Arrow]:
    return {Arrow(a, b, bus.kind) for a in bus.seen for b in bus.seers if layer[a] < layer[b]}


def _buses(arrows: Sequence[Arrow], layer: Mapping[str, int]) -> list[Bus]:
    """Arrows share a bus where it then shows no arrow that the graph lacks."""
    onward = defaultdict(list)
    for seen, seer, kind in arrows:
        if layer[seen] + 1 < layer[seer]:
            onward[seen, kind].append(seer)
    real = set(arrows)
    buses: list[Bus] = []
    for (seen, kind), seers in sorted(onward.items(), key=lambda entry: layer[entry[0][0]]):
        for bus in (bus for bus in buses if bus.kind == kind):
            joined = Bus(kind, [*bus.seen, seen], list(dict.fromkeys(bus.seers + seers)))
            if carried(joined, layer) <= real:
                bus.seen, bus.seers = joined.seen, joined.seers
                break
        else:
            buses.append(Bus(kind, [seen], seers))
    return buses


def _place(
    buses: list[Bus], layer: Mapping[str, int], x: Mapping[str, float], halves: list[float]
) -> None:
    """Short buses run nearest, on the side where they start or else on the emptier one."""

    def passed(bus: Bus) -> range:
        return range(min(map(layer.__getitem__, bus.seen)), max(map(layer.__getitem__, bus.seers)))

    free = {side: [half + _FIRST_BUS_GAP for half in halves] for side in (-1, 1)}

    def nearest(side: int, bus: Bus) -> float:
        return max(free[side][number] for number in passed(bus)[1:])

    for bus in sorted(buses, key=lambda bus: len(passed(bus))):
        if abs(leaning := sum(x[name] for name in bus.seen + bus.seers)) > 1:
            side = 1 if leaning > 0 else -1
        else:
            side = min(free, key=lambda side: nearest(side, bus))
        distance = nearest(side, bus)
        bus.x = side * distance
        for number in range(passed(bus).start, passed(bus).stop + 1):
            free[side][number] = max(free[side][number], distance + _BUS_GAP)
