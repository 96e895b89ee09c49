"""The flow graph as Mermaid and as DOT."""

from html import escape

from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.errors import printable
from perceive_graph.pictures.flow import FlowDiagram, flow_diagram

_LONGEST_LINE = 200


def one_line(text: str) -> str:
    """Users' text, with nothing in it that XML or a font cannot hold."""
    text = printable(text).replace("\n", " ")
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"


def mermaid(spec: Spec, layer: str | None = None, head: str | None = None) -> str:
    """The graph of `spec` as Mermaid text. Arrows run from what is seen to what sees it.

    With `layer` or `head`, only that kind of layer or head counts.

    >>> print(pg.mermaid(pg.loads("{layout: [a, b], rules: [b sees a]}")), end="")
    flowchart TD
        n0["a"]
        n1["b"]
        n0 -->|"b sees a"| n1
    """

    def quoted(text: str) -> str:
        plain = (c if c.isalnum() or c in " .,[]=-" else f"#{ord(c)};" for c in one_line(text))
        return f'"{"".join(plain)}"'

    require_spec(spec)
    graph = flow_diagram(spec.instance, MaskKind(layer, head))
    lines = [f"n{number}[{quoted(name)}]" for number, name in enumerate(graph.nodes)]
    lines += [f"n{a} -->|{quoted(rule)}| n{b}" for a, b, rule in _numbered(graph)]
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def dot(spec: Spec, layer: str | None = None, head: str | None = None) -> str:
    """The graph of `spec` for Graphviz, as `mermaid` has it. `layer` and `head` pick kinds.

    >>> pg.dot(pg.loads("{layout: [a, b], rules: [b sees a]}")).splitlines()[-2].strip()
    'n0 -> n1 [label="b sees a"];'
    """

    def quoted(text: str) -> str:
        return '"' + escape(one_line(text)).replace("\\", "\\\\") + '"'

    require_spec(spec)
    graph = flow_diagram(spec.instance, MaskKind(layer, head))
    lines = ['node [shape=box, style=rounded, fontname="sans-serif"];']
    lines += ['edge [fontname="sans-serif", fontsize=9];']
    lines += [f"n{number} [label={quoted(name)}];" for number, name in enumerate(graph.nodes)]
    lines += [f"n{a} -> n{b} [label={quoted(rule)}];" for a, b, rule in _numbered(graph)]
    return "\n    ".join([f"digraph {quoted(spec.name)} {{", *lines]) + "\n}\n"


def _numbered(graph: FlowDiagram) -> list[tuple[int, int, str]]:
    numbers = {name: number for number, name in enumerate(graph.nodes)}
    return [(numbers[arrow.seen], numbers[arrow.seer], arrow.kind) for arrow in graph.arrows]
