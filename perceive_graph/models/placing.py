"""Places runs of tokens in the spans of a layout, with the latents between them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from perceive_graph.compiler.binding.runs import hides_a_round, steps_into
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import Indices, automaton_of
from perceive_graph.compiler.support.arrays import Array, first_true
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.cursor import Cursor, Row


class Span(NamedTuple):
    segment: str
    indices: Indices
    length: int
    is_put_in: bool = False  # whether it is latent, and the caller's ids have no rows for it


class Placing:
    """Follows one document by the moves that decoding makes, so that both label a token alike."""

    def __init__(self, instance: Instance, latents: Mapping[str, int]) -> None:
        self._instance, self._latents = instance, latents
        self._automaton = automaton_of(instance)
        self._cursor = Cursor(instance, latents, self._automaton.initial, 0)
        self._spans: list[Span] = []

    @property
    def segment(self) -> str | None:
        return self._cursor.segment if self._spans else None

    @property
    def is_generated(self) -> bool:
        return self.segment is not None and self._instance.segments[self.segment].generated

    def enter(self, segment: str) -> bool:
        """Begins a span, if the layout admits one. A latent span is put in and left behind."""
        move = self._cursor.enter(segment)
        if move:
            self._take(*move)
        return move is not None

    def require(self, segment: str) -> None:
        if not self.enter(segment):
            after = "begin a document"
            if self.segment:
                after = f"follow {self._cursor.length} token(s) of '{self.segment}' here"
            missing = self._cursor.missing_before(segment)
            raise BindError(f"the layout does not let '{segment}' {after}{missing}")

    def repeats(self) -> bool:
        """Whether another span of the same segment may follow, with no latents between."""
        move = self._cursor.enter(self._cursor.segment)
        return move is not None and not move[1]

    def fits_before(self, segment: str, length: int, following: str) -> bool:
        """Whether such a span may come now, with only latents between it and `following`."""
        move = self._cursor.enter(segment)
        if move is None or length > move[0].room:
            return False
        further = replace(move[0], length=length).enter(following)
        passed = further and self._automaton.between(move[0].state, further[0].state)
        names = self._automaton.names
        return passed is not None and all(names[each] in self._latents for each, _ in passed)

    def add(self, count: int) -> None:
        """Appends tokens. A full span leads into the next generated one, or one of its own kind."""
        while count:
            if self._cursor.room <= 0 and not self._leave_full_span():
                raise BindError(f"'{self.segment}' has no room for {count} more token(s)")
            taken = min(count, self._cursor.room)
            self._cursor = replace(self._cursor, length=self._cursor.length + taken)
            self._spans[-1] = self._spans[-1]._replace(length=self._cursor.length)
            count -= taken

    def finished(self, is_last: bool) -> list[Span]:
        """The spans. An item's last document may be a prompt, so it goes on to where that ends."""
        if is_last:
            if self._latents and not self._cursor.generates:
                self._take(*self._cursor.onward())
            return self._spans
        for number, indices in self._automaton.between(self._cursor.state, self._automaton.final):
            if (name := self._automaton.names[number]) in self._latents:
                self._spans.append(Span(name, indices, self._latents[name], is_put_in=True))
        return self._spans

    def _leave_full_span(self) -> bool:
        if self.is_generated or self._cursor.segment in self._latents:
            self._take(*self._cursor.onward())
            return self._cursor.room > 0
        return self.enter(self._cursor.segment)

    def _take(self, cursor: Cursor, rows: Sequence[Row]) -> None:
        for name, indices in dict.fromkeys((row.segment, row.indices) for row in rows):
            self._spans.append(Span(name, indices, self._latents[name], is_put_in=True))
        if cursor is not self._cursor and cursor.segment not in self._latents:
            self._spans.append(Span(cursor.segment, cursor.row().indices, 0))
        self._cursor = cursor


def require_rounds_shown(instance: Instance, segment: Array, indices: Array, opens: Array) -> None:
    """Spans that are only listed in order must show where each outer round ends.

    `indices` is [depth, spans], and `opens` marks each document's first span.
    """
    automaton = automaton_of(instance)
    if automaton.depth > 1:
        steps = steps_into(automaton, segment, indices, opens)
        if at := first_true(hides_a_round(automaton, steps)):
            raise BindError(
                f"nothing shows where an outer round of '{automaton.names[segment[at]]}' ends; "
                "begin each with a segment of its own, or bind the batch yourself with `index`"
            )
