"""Bits that say which selections each token belongs to."""

from collections.abc import Iterable, Mapping

import numpy as np

from perceive_graph.compiler.ir.definition import Selection
from perceive_graph.compiler.ir.expr import Expr, variables
from perceive_graph.compiler.lowering.tokens import Array, Spans, Tokens, evaluate_exactly


def reads_only_index(*exprs: Expr) -> bool:
    return all(var.name == "index" for var in variables(*exprs))


def on_spans(expr: Expr, spans: Spans) -> Array:
    values: Array = evaluate_exactly(expr, lambda _: spans.index)
    return values


class Marks:
    """Evaluates selections once per span where it can, and per token only where it must."""

    def __init__(self, bits: Iterable[tuple[Selection, int]], ids: Mapping[str, int]) -> None:
        # For each distinct condition, the bits that it gives to each segment.
        tables: dict[Expr, Array] = {}
        for selection, bit in bits:
            for name, test in selection.items():
                tables.setdefault(test, np.zeros(len(ids) + 1, np.int32))[ids[name]] |= bit
        self._always = tables.pop(True, np.zeros(len(ids) + 1, np.int32))
        self._by_span = {test: table for test, table in tables.items() if reads_only_index(test)}
        self._by_token = {test: tables[test] for test in tables if test not in self._by_span}

    @property
    def reads_tokens(self) -> bool:
        return bool(self._by_token)

    def certain(self, spans: Spans) -> Array:
        """The bits that every token of each span has."""
        bits: Array = self._always[spans.segment]
        for test, table in self._by_span.items():
            bits |= table[spans.segment] * on_spans(test, spans)
        return bits

    def possible(self, spans: Spans) -> Array:
        """The bits that some token of each span may have."""
        bits = self.certain(spans)
        for table in self._by_token.values():
            bits |= table[spans.segment]
        return bits

    def complete(self, certain: Array, tokens: Tokens) -> Array:
        """The bits of each token, given those that its span makes certain."""
        for test, table in self._by_token.items():
            certain = certain | tokens.spread(table[tokens.spans.segment]) * tokens.evaluate(test)
        return certain


def selected(selection: Selection, ids: Mapping[str, int], tokens: Tokens) -> Array:
    """Which tokens, padding included, a selection with no open params holds."""
    marks = Marks([(selection, 1)], ids)
    chosen: Array = marks.complete(tokens.spread(marks.certain(tokens.spans)), tokens) != 0
    return chosen
