"""The flow graph as Mermaid and as DOT."""

from html import escape
from typing import TYPE_CHECKING

from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.errors import printable
from perceive_graph.pictures.flow import FlowGraph, flow_graph

if TYPE_CHECKING:
    from perceive_graph.compiler.spec import Spec

_LONGEST_LINE = 200


def one_line(text: str) -> str:
    """Users' text, with nothing in it that XML or a font cannot hold."""
    text = printable(text).replace("\n", " ")
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"


def mermaid(spec: "Spec", layer: str | None = None) -> str:
    """A flowchart whose arrows follow information, from what is seen to what sees it."""

    def quoted(text: str) -> str:
        plain = (c if c.isalnum() or c in " .,[]=-" else f"#{ord(c)};" for c in one_line(text))
        return f'"{"".join(plain)}"'

    require_spec(spec)
    graph = flow_graph(spec.instance, layer)
    lines = [f"n{number}[{quoted(name)}]" for number, name in enumerate(graph.nodes)]
    lines += [f"n{a} -->|{quoted(rule)}| n{b}" for a, b, rule in _numbered(graph)]
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def dot(spec: "Spec", layer: str | None = None) -> str:
    """The same graph for Graphviz."""

    def quoted(text: str) -> str:
        return '"' + escape(one_line(text)).replace("\\", "\\\\") + '"'

    require_spec(spec)
    graph = flow_graph(spec.instance, layer)
    lines = ['node [shape=box, style=rounded, fontname="sans-serif"];']
    lines += ['edge [fontname="sans-serif", fontsize=9];']
    lines += [f"n{number} [label={quoted(name)}];" for number, name in enumerate(graph.nodes)]
    lines += [f"n{a} -> n{b} [label={quoted(rule)}];" for a, b, rule in _numbered(graph)]
    return "\n    ".join([f"digraph {quoted(spec.name)} {{", *lines]) + "\n}\n"


def _numbered(graph: FlowGraph) -> list[tuple[int, int, str]]:
    numbers = {name: number for number, name in enumerate(graph.nodes)}
    return [(numbers[arrow.seen], numbers[arrow.seer], arrow.kind) for arrow in graph.arrows]
