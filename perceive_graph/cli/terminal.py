"""Specs and masks, drawn in a terminal."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from perceive_graph.compiler.analysis import liveness
from perceive_graph.compiler.checks.verdicts import describe_params
from perceive_graph.compiler.ir.definition import Definition, MaskKind
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.graph import attention_graph
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import printable
from perceive_graph.pictures.sample import samples
from perceive_graph.pictures.variants import chosen_kinds

_COLOURS = ["blue", "green", "magenta", "yellow", "cyan", "red"]
_SPANS_BELOW = 65  # from this many repeats on, the table speaks of segments


def print_library(definitions: Sequence[Definition]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("spec", no_wrap=True)
    table.add_column("what it is")
    for definition in definitions:
        table.add_row(_text(definition.name, "bold"), _text(definition.doc))
    Console().print(table)


def print_specs(specs: Sequence[Spec], inputs: Sequence[str], chosen: MaskKind) -> None:
    kinds = chosen_kinds(specs, chosen)
    documents = samples([spec.instance for spec in specs], inputs)
    for spec, document, kind in zip(specs, documents, kinds, strict=True):
        _print_spec(spec, document, kind)


def _print_spec(spec: Spec, document: Document, chosen: MaskKind) -> None:
    console = Console()
    console.print(
        Text.assemble(_text(spec.name, "bold"), "  ", _text(describe_params(spec.params)))
    )
    console.print(_text(spec.doc))
    for kind in spec.definition.kinds_like(chosen):
        if any(kind):
            console.print(_text(f"\n{kind}", "bold"))
        console.print(_who_sees_whom(spec, kind))
        console.print(_mask(document, kind, console.width), soft_wrap=True)
    for line in liveness.describe(spec.instance):
        console.print(_text(line))


def _who_sees_whom(spec: Spec, kind: MaskKind) -> Table:
    table = Table("span", "sees", "by", box=box.SIMPLE_HEAD)
    graph = attention_graph(spec.definition, spec.params, *kind, spans_below=_SPANS_BELOW)
    for span in graph:
        by_rule: dict[str, list[str]] = {}
        for key in (key for key in graph if graph.has_edge(span, key)):
            for rule in graph.edges[span, key]["rules"]:
                by_rule.setdefault(rule.text, []).append(key)
        if not by_rule:
            by_rule[""] = ["only itself" if spec.definition.self_edges else "nothing"]
        for number, (text, keys) in enumerate(by_rule.items()):
            label = span if number == 0 else ""
            table.add_row(_text(label, "bold"), _text(", ".join(keys)), _text(text, "dim"))
    return table


def _mask(document: Document, kind: MaskKind, width: int) -> Text:
    margin = max((len(span.name) for span in document.spans), default=0) + 1
    most_cells = max(8, (width - margin) // 2)  # a cell takes two characters
    step = max(1, math.ceil(document.length / most_cells))
    shown = np.arange(0, document.length, step)
    visibility = document.visibility(*kind).of_queries(shown[None]).of_keys(shown[None])
    tokens = [document.at(pos) for pos in shown.tolist()]
    ids = document.definition.segment_ids
    colours = [_COLOURS[ids[token.segment] % len(_COLOURS)] for token in tokens]
    names = [token.span for token in tokens]
    labels = ["" if name == above else name for above, name in pairwise(["", *names])]
    sampled = f", of which one in {step} is shown" if step > 1 else ""
    text = _text(f"rows see columns: {document.length} tokens{sampled}\n", "dim")
    for label, colour, row in zip(
        labels, colours, visibility.tile(slice(None), slice(None))[0], strict=True
    ):
        text.append(f"{label:<{margin}}", f"not dim {colour}")
        for seen, key_colour in zip(row, colours, strict=True):
            text.append("# " if seen else ". ", f"not dim {key_colour}" if seen else "dim")
        text.append("\n")
    return text


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
