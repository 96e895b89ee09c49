"""The token table: what is known of each token in a batch, as arrays on the host."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from perceive_graph.compiler.ir.definition import COLUMN, INDEX_FIELDS, is_built_in
from perceive_graph.compiler.ir.expr import Expr, Var, evaluate, magnitude
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError

UNBOUNDED = 2**62  # no expression reaches this, so a sum or difference of two cannot overflow


@dataclass(frozen=True, eq=False)
class Spans:
    """The spans of all rows, in order and without their widths. Each array is [spans].

    Items that are bound side by side share one row of spans. Batches that differ only in their
    widths share one `Spans`, and with it what lowering has worked out from the spans alone.
    """

    segment: Array  # one past the last segment for padding that belongs to none
    indices: Array  # [depth, spans], outermost first
    document: Array  # never decreases, and differs between rows
    real: Array  # False for a stretch of padding that is no span of the layout
    rows: int = 1
    lowered: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lowered": {}}

    @property
    def index(self) -> Array:
        """The outermost index."""
        outermost: Array = self.indices[0]
        return outermost

    def column(self, name: str) -> Array:
        """One of the index fields. It is 0 at a depth that the layout does not have."""
        depth = INDEX_FIELDS.index(name)
        return self.indices[depth] if depth < len(self.indices) else np.zeros_like(self.segment)

    @cached_property
    def document_head(self) -> Array:
        """For each span, the number of the first span in its document."""
        return np.searchsorted(self.document, self.document)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Spans laid over columns. Arrays per token are [B, L], or [1, L] where items agree."""

    spans: Spans
    starts: Array  # [spans] columns; spans tile their rows, and may be empty
    stops: Array
    valid: Array  # bool [B, L]
    fields: Mapping[str, Array]  # tags and attrs, 0 outside their segments

    @property
    def shape(self) -> tuple[int, int]:
        return self.valid.shape[0], self.valid.shape[1]

    @cached_property
    def widths(self) -> Array:
        widths: Array = self.stops - self.starts
        return widths

    def spread(self, per_span: Array) -> Array:
        """[..., spans] as [..., rows, L]."""
        spread = per_span.repeat(self.widths, axis=-1)
        return spread.reshape(*per_span.shape[:-1], self.spans.rows, self.valid.shape[1])

    @cached_property
    def end_to_end(self) -> "Tokens":
        """The same tokens as the documents of one row, in which each item has spans of its own."""
        size, length = self.shape
        if size == 1:
            return self
        spans, copies = self.spans, size if self.spans.rows == 1 else 1
        segment, indices, real, widths = (
            np.tile(each, copies)
            for each in (spans.segment, spans.indices, spans.real, self.widths)
        )
        documents = spans.document.max(initial=0) + 1
        document = (spans.document + np.arange(copies)[:, None] * documents).ravel()
        fields = {name: values.reshape(1, size * length) for name, values in self.fields.items()}
        stops, valid = widths.cumsum(), self.valid.reshape(1, size * length)
        return Tokens(Spans(segment, indices, document, real), stops - widths, stops, valid, fields)

    @cached_property
    def lengths(self) -> Array:
        """The valid tokens in each span, as [B, spans] where items share them, else [1, spans]."""
        valid = self.valid if self.spans.rows == 1 else self.valid.reshape(1, -1)
        if valid.all():
            return self.widths[None].repeat(len(valid), axis=0)
        (filled,) = self.widths.nonzero()
        firsts = (self.widths.cumsum() - self.widths)[filled]
        lengths = np.zeros((len(valid), len(self.widths)), np.int64)
        lengths[:, filled] = np.add.reduceat(valid, firsts, axis=1, dtype=np.int32)
        return lengths

    @cached_property
    def segment(self) -> Array:
        return self.spread(self.spans.segment)

    @cached_property
    def indices(self) -> Array:
        """[depth, B or 1, L], outermost first."""
        return self.spread(self.spans.indices)

    @property
    def index(self) -> Array:
        return self.column("index")

    @cached_property
    def document(self) -> Array:
        return self.spread(self.spans.document)

    @cached_property
    def pos(self) -> Array:
        return np.subtract(self.valid_before[:, :-1], self._valid_before_document)

    @cached_property
    def offset(self) -> Array:
        return np.subtract(self.valid_before[:, :-1], self._valid_before_each(self.starts))

    @cached_property
    def valid_before(self) -> Array:
        """[B, L + 1]: the number of valid tokens to the left of each column."""
        size, length = self.shape
        if self.valid.all():
            return np.broadcast_to(np.arange(length + 1), (size, length + 1))
        counts = np.zeros((size, length + 1), np.int64)
        np.cumsum(self.valid, axis=1, out=counts[:, 1:])
        return counts

    @cached_property
    def _valid_before_document(self) -> Array:
        return self._valid_before_each(self.starts[self.spans.document_head])

    def _valid_before_each(self, origins: Array) -> Array:
        """For each token, the valid tokens to the left of a column that its span names."""
        if not origins.any():
            return np.zeros((1, 1), np.int64)
        if self.spans.rows == 1:
            return self.valid_before[:, origins].repeat(self.widths, axis=1)
        row = (self.widths.cumsum() - self.stops) // self.shape[1]
        return self.spread(self.valid_before[row, origins])

    def column_at(self, pos: Any, step: int = 1) -> Array:
        """For each token, the column of the valid token at `pos * step` in its document.

        A position past the end of the token's document runs on into the next.
        """
        size, length = self.shape
        # Whatever lies past the row's end means the same, and cutting it there avoids overflow.
        pos, step = np.minimum(np.maximum(pos, 0), length), min(step, length)
        counts = self.valid_before[:, -1:]
        number = np.empty(self.shape, np.int32)
        np.minimum(pos * step + self._valid_before_document, counts, out=number, casting="unsafe")
        if counts.min(initial=length) == length:
            return number
        # Each row lists the columns of its valid tokens, and then its end.
        columns = np.full((size, length + 1), length, np.int32)
        everywhere = np.broadcast_to(np.arange(length, dtype=np.int32), self.shape)
        columns[np.arange(length + 1) < counts] = everywhere[self.valid]
        return np.asarray(columns.take(number + np.arange(size)[:, None] * (length + 1)))

    def column(self, name: str) -> Array:
        """A field of every token: an index, `pos`, `offset`, a tag or an attr."""
        if name == COLUMN:
            return np.arange(self.shape[1])[None]
        if name in INDEX_FIELDS:
            return self.spread(self.spans.column(name))
        if is_built_in(name):
            built_in: Array = getattr(self, name)
            return built_in
        if name not in self.fields:
            raise BindError(f"this needs '{name}', which was not given when the batch was bound")
        return self.fields[name]

    def evaluate(self, expr: Expr) -> Any:
        """An expression that reads one token, whichever side it names, for every token."""
        return evaluate_exactly(expr, lambda var: self.column(var.name))


def evaluate_exactly(expr: Expr, column_of: Callable[[Var], Any]) -> Any:
    """An expression over arrays, refused where 64 bits might give another result than Python."""

    def largest_possible(var: Var) -> int:
        return limits.INTEGER if is_built_in(var.name) else UNBOUNDED - 1

    def largest(var: Var) -> int:
        values = np.asarray(column_of(var))
        return max(int(values.max(initial=0)), -int(values.min(initial=0)))

    if magnitude(expr, largest_possible) >= UNBOUNDED and magnitude(expr, largest) >= UNBOUNDED:
        raise BindError("an expression in the spec may overflow 64 bits on this data")
    return evaluate(expr, column_of)
