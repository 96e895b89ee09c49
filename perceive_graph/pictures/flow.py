"""The graph of spans as pictures draw it: an arrow per rule, and long repeats folded."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.graph import attention_graph

_WHOLE_REPEATS = 5  # with more, the middle ones share a node
_SHOWN_AT_EACH_END = 2
_SPANS_BELOW = 129  # from this many repeats on, a node is a whole segment


class Arrow(NamedTuple):
    seen: str
    seer: str
    kind: str  # what the legend calls it: mostly a rule's text

    @property
    def ends(self) -> tuple[str, str]:
        return self.seen, self.seer


@dataclass(frozen=True)
class FlowDiagram:
    nodes: dict[str, bool]  # by name: whether the node stands for several spans
    arrows: list[Arrow]
    homes: dict[tuple[str, int | None], str]  # the node of each span, or of a whole segment

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The nodes that any arrow joins."""
        return list(dict.fromkeys(arrow.ends for arrow in self.arrows))

    def node_of(self, segment: str, index: int) -> str:
        return self.homes.get((segment, index)) or self.homes[segment, None]


def flow_diagram(instance: Instance, layer: str | None, kept: Collection[int] = ()) -> FlowDiagram:
    """Spans with a `kept` index have nodes of their own."""
    instance.definition.require_layer(layer)
    graph = attention_graph(instance.definition, instance.params, layer, spans_below=_SPANS_BELOW)
    folded = _folded(instance, kept)
    spans = {name: (facts["segment"], facts["index"]) for name, facts in graph.nodes(data=True)}
    homes = {span: folded.get(span, name) for name, span in spans.items()}
    nodes = {name: span in folded or span[1] is None for span, name in homes.items()}
    arrows = (
        Arrow(homes[spans[key]], homes[spans[query]], rule.text)
        for query, key in graph.edges
        for rule in graph.edges[query, key]["rules"]
    )
    return FlowDiagram(nodes, list(dict.fromkeys(arrows)), homes)


def _folded(instance: Instance, kept: Collection[int]) -> dict[tuple[str, int | None], str]:
    names: dict[tuple[str, int | None], str] = {}
    for block, count in zip(instance.layout, instance.counts, strict=True):
        if count is None or not _WHOLE_REPEATS < count < _SPANS_BELOW:
            continue
        segments = [segment.name for segment in block.segments]
        middle = range(_SHOWN_AT_EACH_END, count - _SHOWN_AT_EACH_END)
        for is_kept, run in groupby(middle, kept.__contains__):
            if len(indices := list(run)) > 1 and not is_kept:
                name = f"{', '.join(segments)} [{indices[0]} to {indices[-1]}]"
                names.update({(segment, i): name for segment in segments for i in indices})
    return names
