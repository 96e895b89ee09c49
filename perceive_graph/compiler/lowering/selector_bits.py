"""Bits that say which selections each token belongs to."""

from collections.abc import Iterable, Mapping

import numpy as np

from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Selection
from perceive_graph.compiler.ir.expr import Expr, variables
from perceive_graph.compiler.lowering.tokens import Spans, Tokens, evaluate_exactly
from perceive_graph.compiler.support.arrays import Array


def reads_only_indices(expr: Expr) -> bool:
    return all(var.name in INDEX_FIELDS for var in variables(expr))


def on_spans(expr: Expr, spans: Spans, chosen: Array | slice = slice(None)) -> Array:
    """An expression that reads only indices, for the chosen spans."""
    values: Array = evaluate_exactly(expr, lambda var: spans.column(var.name)[chosen])
    return values


class SelectorBits:
    """Evaluates selections once per span where it can, and per token only where it must."""

    def __init__(self, bits: Iterable[tuple[Selection, int]], ids: Mapping[str, int]) -> None:
        # For each distinct condition, the bits that it gives to each segment.
        tables: dict[Expr, Array] = {}
        for selection, bit in bits:
            for name, test in selection.items():
                tables.setdefault(test, np.zeros(len(ids) + 1, np.int32))[ids[name]] |= bit
        self._always = tables.pop(True, np.zeros(len(ids) + 1, np.int32))
        self._by_span = {test: table for test, table in tables.items() if reads_only_indices(test)}
        self._by_token = {test: tables[test] for test in tables if test not in self._by_span}

    def certain(self, spans: Spans) -> Array:
        """The bits that every token of each span has."""
        bits: Array = self._always[spans.segment]
        for test, table in self._by_span.items():
            bits |= table[spans.segment] * on_spans(test, spans)
        return bits

    def possible(self, certain: Array, spans: Spans) -> Array:
        """The bits that some token of each span may have, given those that are certain."""
        for table in self._by_token.values():
            certain = certain | table[spans.segment]
        return certain

    def complete(self, certain: Array, tokens: Tokens) -> Array:
        """The bits of each token, given those that its span makes certain."""
        for test, table in self._by_token.items():
            certain = certain | tokens.spread(table[tokens.spans.segment]) * tokens.evaluate(test)
        return certain

    def on_tokens(self, tokens: Tokens) -> Array:
        return self.complete(tokens.spread(self.certain(tokens.spans)), tokens)


def selected(selection: Selection, ids: Mapping[str, int], tokens: Tokens) -> Array:
    """Which tokens, padding included, a selection with no open params holds."""
    return SelectorBits([(selection, 1)], ids).on_tokens(tokens).astype(bool)
