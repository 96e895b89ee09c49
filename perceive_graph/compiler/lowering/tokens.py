"""What is known of each token in a batch, as arrays on the host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from perceive_graph.compiler.ir.definition import COLUMN
from perceive_graph.compiler.ir.expr import Expr, Op, Var, evaluate, magnitude
from perceive_graph.compiler.support.errors import BindError

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Spans:
    """The spans of all rows, in order and without their widths. Each array is [spans].

    Items that are bound side by side share one row of spans. Batches that differ only in their
    widths share one `Spans`, and with it all the work that `plans` holds.
    """

    segment: Array  # one past the last segment for padding that belongs to none
    index: Array
    document: Array  # never decreases, and differs between rows
    real: Array  # False for a stretch of padding that is no span of the layout
    rows: int = 1
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plans": {}}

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
    fields: Mapping[str, Array]  # tags (bool) and attrs (int64), 0 outside their segments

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
    def segment(self) -> Array:
        return self.spread(self.spans.segment)

    @cached_property
    def index(self) -> Array:
        return self.spread(self.spans.index)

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
        row = (self.widths.cumsum() - self.stops) // max(1, self.shape[1])
        return self.spread(self.valid_before[row, origins])

    def column_at(self, pos: Any, step: int = 1) -> Array:
        """For each token, the column of the valid token at `pos * step` in its document.

        A position past the end of the token's document runs on into the next.
        """
        size, length = self.shape
        number = np.minimum(np.maximum(pos, 0), length) * step + self._valid_before_document
        counts = self.valid_before[:, -1:]
        number = np.minimum(number, counts, out=np.empty(self.shape, np.int32), casting="unsafe")
        if counts.min(initial=length) == length:
            return np.asarray(number)
        # Each row lists the columns of its valid tokens, and then its end.
        columns = np.full((size, length + 1), length, np.int32)
        everywhere = np.broadcast_to(np.arange(length, dtype=np.int32), self.shape)
        columns[np.arange(length + 1) < counts] = everywhere[self.valid]
        return np.asarray(columns.take(number + np.arange(size)[:, None] * (length + 1)))

    def column(self, name: str) -> Array:
        """A field of every token: `index`, `pos`, `offset`, a tag or an attr."""
        if name == COLUMN:
            return np.arange(self.shape[1])[None]
        if name in ("index", "pos", "offset"):
            built_in: Array = getattr(self, name)
            return built_in
        if name not in self.fields:
            raise BindError(f"this needs '{name}', which was not given when the batch was bound")
        return self.fields[name]

    def evaluate(self, expr: Expr) -> Any:
        """An expression that reads one token, whichever side it names, for every token."""
        return evaluate_exactly(expr, lambda var: self.column(var.name))


def evaluate_exactly(expr: Expr, column_of: Any) -> Any:
    """An expression over arrays, refused where 64 bits might give another result than Python."""

    def largest(var: Var) -> int:
        values = np.asarray(column_of(var))
        return max(int(values.max(initial=0)), -int(values.min(initial=0)))

    if _has_arithmetic(expr) and magnitude(expr, largest) >= 2**62:
        raise BindError("an expression in the spec may overflow 64 bits on this data")
    return evaluate(expr, column_of)


def _has_arithmetic(expr: Expr) -> bool:
    return isinstance(expr, Op) and (
        expr.op in ("+", "-", "*", "//") or any(map(_has_arithmetic, expr.args))
    )


def chunks(begin: int, end: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(at, min(at + step, end)) for at in range(begin, end, step))


def numbered(chosen: Array) -> Array:
    """Bool [B, L] as [B, n]: the columns that are set, then -1 where an item has fewer."""
    counts = chosen.sum(axis=1, keepdims=True)
    columns = np.full((len(chosen), counts.max(initial=0)), -1)
    columns[np.arange(columns.shape[1]) < counts] = chosen.nonzero()[1]
    return columns
