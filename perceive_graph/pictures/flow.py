"""The graph of spans as pictures draw it: an arrow per rule, and long repeats folded."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import Indices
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
    homes: dict[tuple[str, Indices | None], str]  # the node of each span, or of a whole segment

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The nodes that any arrow joins."""
        return list(dict.fromkeys(arrow.ends for arrow in self.arrows))

    def node_of(self, segment: str, indices: Indices) -> str:
        return self.homes.get((segment, indices)) or self.homes[segment, None]


def flow_diagram(instance: Instance, kind: MaskKind, kept: Collection[Indices] = ()) -> FlowDiagram:
    """Spans with `kept` indices have nodes of their own."""
    definition = instance.definition
    definition.require_layer(kind.layer)
    definition.require_head(kind.head)
    graph = attention_graph(definition, instance.params, *kind, spans_below=_SPANS_BELOW)
    spans = {name: (facts["segment"], facts["indices"]) for name, facts in graph.nodes(data=True)}
    folded = {span: name for span in spans.values() if (name := _fold(instance, *span, kept))}
    homes = {span: folded.get(span, name) for name, span in spans.items()}
    nodes = {name: span in folded or span[1] is None for span, name in homes.items()}
    arrows = (
        Arrow(homes[spans[key]], homes[spans[query]], rule.text)
        for query, key in graph.edges
        for rule in graph.edges[query, key]["rules"]
    )
    return FlowDiagram(nodes, list(dict.fromkeys(arrows)), homes)


def _fold(
    instance: Instance, segment: str, indices: Indices | None, kept: Collection[Indices]
) -> str | None:
    """The node that a span shares with the middle rounds of the outermost long repeat, if any."""
    if indices is None:
        return None
    for depth, block in enumerate(instance.blocks_around[segment]):
        count, index = instance.optional(block.count) or 0, indices[depth]
        ends = [*range(_SHOWN_AT_EACH_END), *range(count - _SHOWN_AT_EACH_END, count)]
        shown = {*ends, *(each[depth] for each in kept if depth < len(each))}
        if count > _WHOLE_REPEATS and index not in shown:
            first = max(each for each in shown if each < index) + 1
            last = min(each for each in shown if each > index) - 1
            if first < last:
                names = ", ".join(each.name for each in block.segments)
                rounds = [*map(str, indices[:depth]), f"{first} to {last}"]
                return f"{names} [{', '.join(rounds)}]"
    return None
