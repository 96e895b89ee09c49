"""One concrete document under a real mask.

Sets of tokens are Python integers, with one bit per position.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from perceive_graph.compiler.ir.definition import Clause, Selection, last_field, select_given
from perceive_graph.compiler.ir.expr import Expr, Var
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.lowering import lower
from perceive_graph.compiler.lowering.plan import plan_for
from perceive_graph.compiler.lowering.selector_bits import selected
from perceive_graph.compiler.lowering.tokens import Spans, Tokens, evaluate_exactly
from perceive_graph.compiler.proof.nesting import Nesting, Unit
from perceive_graph.compiler.proof.places import (
    Span,
    TokenAt,
    at_depth,
    clause_between,
    typed_fields,
)
from perceive_graph.compiler.support.arrays import Array

_CELLS_AT_ONCE = 2**18


class Document:
    """Valid tokens only. The mask is the compiler's own, unless `mask` gives one by layer."""

    def __init__(
        self,
        instance: Instance,
        spans: Sequence[Span],
        fields: Mapping[str, Mapping[int, int]],
        mask: Mapping[str | None, Array] | None = None,
    ) -> None:
        self.instance, self.spans, self.fields = instance, tuple(spans), fields
        self.definition = definition = instance.definition
        self.kinds = definition.layer_kinds_or_none
        self.length = sum(span.length for span in self.spans)
        self._given = mask
        self.visibility = cache(
            lambda kind, head=None: lower(plan_for(instance, kind, head), self.tokens)
        )
        self._rows: dict[tuple[str | None, str | None, int], int] = {}
        self._generated = [segment.generated for segment in definition.segments.values()]
        self._paths = dict(zip(definition.segments, Nesting(definition, {}).paths, strict=True))
        # Spans that were bound as labels leave out the empty ones, so rounds decide what is last.
        self._last_rounds = {
            (unit, span.indices[: unit.depth]): at_depth(span.indices, unit.depth)
            for span in self.spans
            for unit in self._paths[span.segment]
        }
        lasts = {Var("last", name): self._last(path[0], ()) for name, path in self._paths.items()}
        self.constants: dict[Var, Expr] = {**instance.values, **lasts}

    @cached_property
    def tokens(self) -> Tokens:
        definition, depths = self.definition, range(self.definition.nesting)
        ids = definition.segment_ids
        table = [
            (ids[span.segment], span.length, *(at_depth(span.indices, depth) for depth in depths))
            for span in self.spans
        ]
        columns = np.array(table, np.int64).reshape(-1, 2 + len(depths)).T
        segment, widths, indices = columns[0], columns[1], columns[2:]
        shape = 1, self.length
        fields = {name: np.zeros(shape, np.int64) for name in (*definition.tags, *definition.attrs)}
        for name, values in self.fields.items():
            fields[name][0, list(values)] = list(values.values())
        for depth in depths[1:]:
            lasts = [at_depth(self._lasts_of(span), depth) for span in self.spans]
            fields[last_field(depth)] = np.array(lasts, np.int64).repeat(widths)[None]
        stops = widths.cumsum()
        layout = Spans(segment, indices, np.zeros_like(segment), np.ones(len(segment), bool))
        return Tokens(layout, stops - widths, stops, np.ones(shape, bool), fields)

    def _last(self, unit: Unit, indices: tuple[int, ...]) -> int:
        return self._last_rounds.get((unit, indices[: unit.depth]), -1)

    def _lasts_of(self, span: Span) -> tuple[int, ...]:
        return tuple(self._last(unit, span.indices) for unit in self._paths[span.segment])

    def row(self, query: int, kind: str | None = None, head: str | None = None) -> int:
        """The keys that a token sees in one kind of layer and of head. None stands for any."""
        keys = 0
        for mask in self.definition.kinds:
            if kind in (None, mask.layer) and head in (None, mask.head):
                if (*mask, query) not in self._rows:
                    self._load_rows(query, *mask)
                keys |= self._rows[*mask, query]
        return keys

    def _load_rows(self, query: int, kind: str | None, head: str | None) -> None:
        step = max(1, _CELLS_AT_ONCE // self.length)
        rows = slice(query - query % step, query - query % step + step)
        if self._given is None:
            tile = self.visibility(kind, head).tile(slice(None), rows)[0]
        else:
            tile = self._given[kind][rows]
        for number, flags in enumerate(tile, rows.start):
            self._rows[kind, head, number] = as_set(flags)

    def sampled_from(self, query: int) -> int:
        """The row before a token if the token is generated, and otherwise nothing."""
        return 1 << (query - 1) if query and self._generated[self.tokens.segment[0, query]] else 0

    def step(self, query: int, sampling: bool, kind: str | None = None) -> int:
        """What a token depends on in one hop: what it sees, and the row it is sampled from."""
        keys = self.row(query, kind)
        return keys | self.sampled_from(query) if sampling else keys

    def select(self, selection: Selection, indices: Mapping[Var, int] | None = None) -> int:
        """The tokens of a selection, for these values of a check's index names."""
        known = select_given(selection, {**self.constants, **(indices or {})})
        return as_set(selected(known, self.definition.segment_ids, self.tokens)[0])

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
        return TokenAt(
            span.name, span.segment, span.indices, offset, pos, fields, self._lasts_of(span)
        )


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
