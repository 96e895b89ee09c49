"""One view of side-by-side and labelled tokens, for work that is done segment by segment."""

from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.lowering.tokens import Array, Tokens


class Part(NamedTuple):
    """Some spans, none of them empty, and their columns."""

    spans: Array
    columns: slice | Array
    heads: Array  # where each span begins among `columns`
    width: int


_ONE_HEAD = np.zeros(1, np.int64)


class Strip:
    """Tokens as [items, columns], where all items share their spans.

    Items that have spans of their own are laid end to end, as the documents of a single item.
    """

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.spans, self.widths = tokens, tokens.spans, tokens.widths
        self.joined = tokens.spans.rows != 1
        self.valid = self.fold(tokens.valid)
        self.stops = self.widths.cumsum() if self.joined else tokens.stops
        self.starts = self.stops - self.widths if self.joined else tokens.starts

    def fold(self, per_token: Array) -> Array:
        """[..., B, L] as [..., items, columns]."""
        *leading, size, length = per_token.shape
        return per_token.reshape(*leading, 1, size * length) if self.joined else per_token

    def column(self, name: str) -> Array:
        return self.fold(self.tokens.column(name))

    def spread(self, per_span: Array) -> Array:
        return per_span.repeat(self.widths, axis=-1)

    def count_valid(self) -> tuple[Array, Array]:
        """The offset of each valid token, with 0 for padding, and the length of each span."""
        before = np.zeros((len(self.valid), self.valid.shape[1] + 1), np.int32)
        np.add.accumulate(self.valid, axis=1, dtype=np.int32, out=before[:, 1:])
        origins = before.take(self.starts, axis=1)
        offsets = before[:, :-1] - self.spread(origins)
        offsets *= self.valid
        return offsets, np.subtract(before.take(self.stops, axis=1), origins, dtype=np.int64)

    def span(self, number: int) -> Part:
        start, stop = self.starts.item(number), self.stops.item(number)
        return Part(_ONE_HEAD + number, slice(start, stop), _ONE_HEAD, stop - start)

    def part(self, segment: int) -> Part:
        own = self.spans.segment == segment
        (spans,) = own.nonzero()
        if len(spans) == 1:
            return self.span(spans.item())
        spans = spans[self.widths[spans] > 0]
        widths = self.widths[spans]
        (columns,) = self.spread(own).nonzero()
        return Part(spans, columns, widths.cumsum() - widths, len(columns))

    def slots(self, part: Part) -> Array:
        """For each of the part's columns, how many of its span's columns come before it."""
        slots = np.arange(part.width)
        return slots - part.heads.repeat(self.widths[part.spans]) if len(part.spans) > 1 else slots

    def largest_valid(self, part: Part, values: Array) -> Array:
        """[axes, items, n] as [items, spans]: the largest value on a valid token, at least -1."""
        largest = np.where(self.valid[:, part.columns], np.maximum.reduce(values), -1)
        return np.maximum.reduceat(largest, part.heads, axis=1)
