"""One side of a drawn mask: which tokens each cell holds, and where cells and labels lie."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arrays import Array, changes, widths_from

_CELLS = 360  # about so many to a side, however long the sequence
_MOST_PIECES = 160
_MOST_LABELS = 20
_SMALLEST_SHARE = 1 / 120  # of a side, below which a piece would be lost at true scale
_SHRINKING_POWER = 0.3
_SORTING_FLAGS = 4  # how many of the tags, with padding, tell the tokens of a cell apart
_COUNTABLE = 56  # with more tokens, labels say how many each span has


class Label(NamedTuple):
    text: str
    begin: float
    end: float


class Axis:
    """Places run from 0 to 1. Long spans shrink where short ones would otherwise vanish."""

    def __init__(
        self,
        instance: Instance,
        tokens: Tokens,
        item: int,
        columns: Array | None = None,
        to_scale: bool = False,
    ) -> None:
        self.definition = definition = instance.definition
        self.columns = np.arange(tokens.shape[1]) if columns is None else columns
        self.length = length = len(self.columns)

        def own(column: Array) -> Array:
            values: Array = np.broadcast_to(column, tokens.shape)[item, self.columns]
            return values

        self._segment, self._indices = own(tokens.segment), [own(each) for each in tokens.indices]
        self.padding = ~own(tokens.valid)
        self.tags = {n: own(tokens.fields[n]) != 0 for n in definition.tags if n in tokens.fields}
        document = own(tokens.document)
        self._by_span = _starts(document, self._segment, *self._indices)
        # From the innermost depth out: a piece is a whole block, within one round around it.
        blocks = [each[self._segment] for each in automaton_of(instance).block]
        self._by_block = [
            _starts(document, *blocks[: depth + 1], *self._indices[:depth])
            for depth in reversed(range(len(blocks)))
        ]
        self.by_document = _starts(document)

        finest = np.union1d(self._by_span, _starts(self.padding, *self.tags.values()))
        cuts = self._finest(_MOST_PIECES, finest)
        sizes = widths_from(cuts, length)
        self.to_scale = to_scale or bool(sizes.min(initial=length) >= _SMALLEST_SHARE * length)
        shares = sizes if self.to_scale else sizes**_SHRINKING_POWER
        shares = shares / max(1, shares.sum())
        self._knots = np.append(cuts, length), np.append(0, shares.cumsum())
        counts = sizes if length <= _CELLS else np.minimum(sizes, np.ceil(shares * _CELLS))
        cells = (
            cut + np.arange(count) * size // count
            for cut, size, count in zip(cuts, sizes, counts.astype(int), strict=True)
        )
        self.cells = np.concatenate([*cells, np.zeros(0, int)])  # the first token of each
        self.edges = self.place(np.append(self.cells, length))

    @property
    def is_exact(self) -> bool:
        return len(self.cells) == self.length

    @cached_property
    def samples(self) -> Array:
        """In each cell, the first token of each sort: by segment, tags and padding."""
        sort = self._segment.astype(np.int64)
        for flags in [self.padding, *self.tags.values()][:_SORTING_FLAGS]:
            sort = 2 * sort + flags
        starts = np.union1d(self.cells, _starts(sort))
        cell = self.cells.searchsorted(starts, side="right")
        first = np.unique(sort[starts] * (len(self.cells) + 1) + cell, return_index=True)[1]
        return np.sort(starts[first])

    def place(self, tokens: Array) -> Array:
        places: Array = np.interp(tokens, *self._knots)
        return places

    def cell_of(self, token: int) -> int:
        return int(self.cells.searchsorted(token, side="right")) - 1

    def middle_of(self, token: int) -> float:
        return float(self.place(np.array(token + 0.5)))

    def labels(self, with_lengths: bool) -> Iterator[Label]:
        starts = self._finest(_MOST_LABELS).tolist()
        for begin, end in zip(starts, [*starts[1:], self.length], strict=False):
            first, last = self._name(begin), self._name(end - 1)
            text = first if first == last else f"{first} … {last}"
            if len(starts) < len(self.by_document):
                text = f"{len(self.by_document):,} documents"
            if with_lengths and self.length > _COUNTABLE and end - begin > 1:
                text += f" ({end - begin:,})"
            yield Label(text, *self.place(np.array([begin, end])).tolist())

    def _name(self, token: int) -> str:
        names = list(self.definition.segments)
        if self._segment[token] == len(names):
            return "padding"
        indices = [int(each[token]) for each in self._indices]
        return self.definition.span_name(names[self._segment[token]], indices)

    def _finest(self, most: int, *finer: Array) -> Array:
        """The first token of each piece, in the finest division that has at most `most`."""
        as_one_piece = self.by_document[:1]
        choices = *finer, self._by_span, *self._by_block, self.by_document, as_one_piece
        return next(starts for starts in choices if len(starts) <= most)


def _starts(*columns: Array) -> Array:
    """The tokens that differ from the one before in some column."""
    return np.flatnonzero(changes(*columns))
