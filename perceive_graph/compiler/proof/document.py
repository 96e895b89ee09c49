"""One concrete document under a real mask.

Sets of tokens are Python integers, with one bit per position.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from perceive_graph.compiler.ir.definition import Clause, Selection, select_given
from perceive_graph.compiler.ir.expr import CHECK_INDEX, Expr, Var
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.lowering import lower
from perceive_graph.compiler.lowering.plan import plan_for
from perceive_graph.compiler.lowering.selector_bits import selected
from perceive_graph.compiler.lowering.tokens import Spans, Tokens, evaluate_exactly
from perceive_graph.compiler.proof.places import (
    Span,
    TokenAt,
    clause_between,
    typed_fields,
    value_between,
)
from perceive_graph.compiler.support.arrays import Array

_CELLS_AT_ONCE = 2**18


class Document:
    """Valid tokens only. The mask is the compiler's own, unless `mask` gives another."""

    def __init__(
        self,
        instance: Instance,
        spans: Sequence[Span],
        fields: Mapping[str, Mapping[int, int]],
        mask: Mapping[str | None, Array] | None = None,
    ) -> None:
        self.instance, self.spans, self.fields = instance, tuple(spans), fields
        self.definition = definition = instance.definition
        self.kinds = definition.mask_kinds
        self.tokens = _tokens(instance, self.spans, fields)
        self.length = self.tokens.shape[1]
        self._given = mask
        self.visibility = cache(lambda kind: lower(plan_for(instance, kind), self.tokens))
        self._rows: dict[tuple[str | None, int], int] = {}
        self._generated = [segment.generated for segment in definition.segments.values()]
        # Spans that were bound as labels leave out the empty ones, so rounds decide what is last.
        highest = {span.segment: span.number for span in self.spans}
        lasts = {
            Var("last", segment.name): max(highest.get(each.name, -1) for each in unit)
            for block in definition.layout
            for unit in block.units
            for segment in unit
        }
        self.constants: dict[Var, Expr] = {**instance.values, **lasts}

    def row(self, query: int, kind: str | None = None) -> int:
        """The keys that a token sees in one kind of layer, or with None in any."""
        keys = 0
        for each in self.kinds if kind is None else [kind]:
            if (each, query) not in self._rows:
                step = max(1, _CELLS_AT_ONCE // self.length)
                rows = slice(query - query % step, query - query % step + step)
                if self._given is None:
                    tile = self.visibility(each).tile(slice(None), rows)[0]
                else:
                    tile = self._given[each][rows]
                for number, flags in enumerate(tile, rows.start):
                    self._rows[each, number] = as_set(flags)
            keys |= self._rows[each, query]
        return keys

    def step(self, query: int, sampling: bool, kind: str | None = None) -> int:
        """What a token depends on in one hop: what it sees, and the row it is sampled from."""
        keys = self.row(query, kind)
        if sampling and query > 0 and self._generated[self.tokens.segment[0, query]]:
            keys |= 1 << (query - 1)
        return keys

    def values(self, i: int) -> dict[Var, Expr]:
        return {**self.constants, CHECK_INDEX: i}

    def select(self, selection: Selection, i: int) -> int:
        chosen = selected(
            select_given(selection, self.values(i)), self.definition.segment_ids, self.tokens
        )
        return as_set(chosen[0])

    def value(self, expr: Expr, query: int = 0, i: int = 0) -> int:
        """An expression that reads no token but the query, in Python's integers."""
        token = self.at(query)
        return value_between(expr, self.values(i), token, token)

    def related(self, test: Expr, query: int) -> int:
        """The keys that meet a test with this query. The test reads nothing but tokens."""

        def column_of(var: Var) -> Array:
            column: Array = self.tokens.column(var.name)[0]
            return column[query : query + 1] if var.scope == "query" else column

        return as_set(np.broadcast_to(evaluate_exactly(test, column_of), self.length))

    def largest(self, field: str) -> int:
        """The greatest absolute value that a field has in any token."""
        return int(np.abs(self.tokens.column(field)).max(initial=0))

    def clause_between(self, query: int, key: int) -> Clause | None:
        return clause_between(self.definition, self.constants, self.at(query), self.at(key))

    def at(self, pos: int) -> TokenAt:
        span = self.spans[int(self.tokens.stops.searchsorted(pos, side="right"))]
        segment = self.definition.segments[span.segment]
        own = {name: self.fields.get(name, {}).get(pos, 0) for name in segment.fields}
        fields = typed_fields(segment, own)
        offset = int(self.tokens.offset[0, pos])
        return TokenAt(span.name, span.segment, span.number, offset, pos, fields)


def contains(tokens: int, pos: int) -> bool:
    return bool(tokens >> pos & 1)


def members(tokens: int) -> Iterator[int]:
    while tokens:
        lowest = tokens & -tokens
        yield lowest.bit_length() - 1
        tokens ^= lowest


def by_position(column: Array) -> dict[int, int]:
    """A field of the valid tokens in the form that a document holds: the values that are not 0."""
    return {pos: int(value) for pos, value in enumerate(column.tolist()) if value}


def as_set(flags: Array) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _tokens(
    instance: Instance, spans: Sequence[Span], fields: Mapping[str, Mapping[int, int]]
) -> Tokens:
    definition = instance.definition
    table = [(definition.segment_ids[span.segment], span.number, span.length) for span in spans]
    segment, index, widths = np.array(table, np.int64).reshape(-1, 3).T
    stops = widths.cumsum()
    shape = 1, int(widths.sum())
    columns = {name: np.zeros(shape, np.int64) for name in (*definition.tags, *definition.attrs)}
    for name, values in fields.items():
        columns[name][0, list(values)] = list(values.values())
    layout = Spans(segment, index[None], np.zeros_like(index), np.ones(len(index), bool))
    return Tokens(layout, stops - widths, stops, np.ones(shape, bool), columns)
